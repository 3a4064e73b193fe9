//! The pages of a template that a clone touches up to the end of its first command.
//!
//! A clone pays a host page fault for each page that it touches first, on the vCPU's own time.
//! Reading one byte of each page from outside takes those faults ahead, on another core. They are
//! read faults, so the pages stay shared.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::fs::{Advice, fadvise};
use sandboxd_sys::advice::will_need;
use serde::{Deserialize, Serialize};

use crate::guest_ram::present;
use crate::mappings::Mapping;
use crate::page::{PAGE, PAGE_BYTES, cut};
use crate::{Template, files};

const FORMAT: u32 = 1;
const IOV_MAX: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet {
    format: u32,
    /// For each file, ranges of page numbers in rising order.
    files: BTreeMap<String, Vec<Range<u64>>>,
}

impl WorkingSet {
    /// The pages that the process has mapped from the files in `folder`, as it sees that path.
    pub fn record(pid: u32, folder: &str) -> io::Result<Self> {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
        let mut pages: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
        for mapping in maps.lines().filter_map(Mapping::parse) {
            let Some(name) = mapping.file_in(folder) else {
                continue;
            };
            let present = present(&pagemap, mapping.addresses.clone())?;
            let page = |address| (mapping.offset + (address - mapping.addresses.start)) / PAGE;
            pages.entry(name).or_default().extend(present.map(page));
        }
        let files = pages.into_iter().map(|(name, pages)| (name.to_owned(), ranges(pages)));
        Ok(Self { format: FORMAT, files: files.collect() })
    }

    pub fn save(&self, template: &Template) -> Result<()> {
        Ok(fs::write(template.folder.join(files::WORKING_SET), serde_json::to_vec(self)?)?)
    }

    pub fn load(template: &Template) -> Result<Self> {
        let path = template.folder.join(files::WORKING_SET);
        let read = || -> Result<Self> {
            let mut set: Self = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(set.format == FORMAT, "it has format {}, not {FORMAT}", set.format);
            set.files.retain(|name, _| template.mapped_files().any(|mapped| mapped == name));
            Ok(set)
        };
        read().with_context(|| format!("reading {}", path.display()))
    }

    pub fn pages_of(&self, name: &str) -> &[Range<u64>] {
        self.files.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().flatten().map(|pages| (pages.end - pages.start) * PAGE).sum()
    }

    /// Starts reading the working set's pages of the file `name` from `path` into the page cache.
    /// They are then charged to this process, and not to whichever sandbox would have touched them
    /// first.
    pub fn read_ahead(&self, name: &str, path: &Path) -> io::Result<()> {
        if let Some(ranges) = self.files.get(name) {
            let file = File::open(path)?;
            for part in ranges.iter().flat_map(|it| readahead_parts(it.start * PAGE..it.end * PAGE))
            {
                fadvise(
                    &file,
                    part.start,
                    (part.end - part.start).try_into().ok(),
                    Advice::WillNeed,
                )?;
            }
        }
        Ok(())
    }

    /// Maps these pages into the process, which sees the template at `folder`.
    ///
    /// Those that are not cached are first asked for all at once. A fault would wait for each in turn,
    /// and the kernel would read its neighbours too.
    pub fn map_into(&self, pid: u32, folder: &str) -> io::Result<()> {
        let ranges = self.addresses(&fs::read_to_string(format!("/proc/{pid}/maps"))?, folder);
        let parts: Vec<_> = ranges.iter().cloned().flat_map(readahead_parts).collect();
        parts.chunks(IOV_MAX).try_for_each(|batch| will_need(pid, batch))?;

        let pages = ranges.into_iter().flat_map(|range| range.step_by(PAGE_BYTES));
        let touch = |address: u64| Some(RemoteIoVec { base: address.try_into().ok()?, len: 1 });
        let touches: Vec<_> = pages.filter_map(touch).collect();
        let mut discarded = [0; IOV_MAX];
        for batch in touches.chunks(IOV_MAX) {
            process_vm_readv(
                Pid::from_raw(pid.cast_signed()),
                &mut [IoSliceMut::new(&mut discarded)],
                batch,
            )?;
        }
        Ok(())
    }

    /// Where a process with these `maps` has the pages, whichever file an extent takes them from.
    fn addresses(&self, maps: &str, folder: &str) -> Vec<Range<u64>> {
        let (mut found, mut last) = (Vec::new(), None);
        for mapping in maps.lines().filter_map(Mapping::parse) {
            let Range { start, end } = mapping.addresses;
            let (name, first) = match (mapping.file_in(folder), last) {
                (Some(name), _) => (name, mapping.offset / PAGE),
                (None, Some((name, next, at))) if at == start && mapping.is_extent() => {
                    (name, next)
                }
                _ => continue,
            };
            let pages = first..first + (end - start) / PAGE;
            last = Some((name, pages.end, end));
            let address = |page| start + (page - first) * PAGE;
            let wanted = cut(pages, self.pages_of(name)).filter(|part| part.1);
            found.extend(wanted.map(|(pages, _)| address(pages.start)..address(pages.end)));
        }
        found
    }
}

/// The kernel caps each request at the device's readahead limit, which is never below 32 pages.
fn readahead_parts(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = bytes.end;
    bytes.step_by(32 * PAGE_BYTES).map(move |start| start..end.min(start + 32 * PAGE))
}

fn ranges(mut pages: Vec<u64>) -> Vec<Range<u64>> {
    pages.sort_unstable();
    pages.dedup();
    pages.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len() as u64).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn pages_under_an_extent_are_found_by_their_place_in_the_guest() {
        let maps = "\
10000-12000 rw-p 00000000 fe:00 12 /template/memory
12000-14000 rw-p 00070000 fe:00 13 /data/packs/ab
14000-16000 rw-p 00004000 fe:00 14 /data/templates/base/memory
16000-18000 rw-p 00006000 fe:00 12 /template/memory
18000-19000 rw-p 00000000 00:00 0
";
        let files = [(files::MEMORY.to_owned(), vec![1..3, 5..7, 8..9])].into();
        let found = WorkingSet { format: FORMAT, files }.addresses(maps, "/template");
        assert_eq!(found, [0x11, 0x12, 0x15, 0x16].map(|page| page * PAGE..(page + 1) * PAGE));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_hold_exactly_the_pages(pages in prop::collection::vec(0..64_u64, 0..100)) {
            let ranges = ranges(pages.clone());
            prop_assert!(ranges.windows(2).all(|pair| pair[0].end < pair[1].start));
            let covered: Vec<_> = ranges.into_iter().flatten().collect();
            prop_assert_eq!(covered, Vec::from_iter(std::collections::BTreeSet::from_iter(pages)));
        }
    }
}
