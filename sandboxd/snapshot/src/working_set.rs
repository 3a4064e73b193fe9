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
use serde::{Deserialize, Serialize};

use crate::guest_ram::present;
use crate::mappings::Mapping;
use crate::page::PAGE;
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
            // The kernel caps each call at the device's readahead limit, which is never below 32
            // pages.
            for first in ranges
                .iter()
                .flat_map(|pages| pages.clone().step_by(32).map(|page| page..pages.end))
            {
                let length = (first.end - first.start).min(32) * PAGE;
                fadvise(&file, first.start * PAGE, length.try_into().ok(), Advice::WillNeed)?;
            }
        }
        Ok(())
    }

    /// Maps these pages into the process, which sees the template at `folder`.
    pub fn map_into(&self, pid: u32, folder: &str) -> io::Result<()> {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let mut touches = Vec::new();
        for mapping in maps.lines().filter_map(Mapping::parse) {
            let ranges = mapping.file_in(folder).and_then(|name| self.files.get(name));
            let addresses = ranges.into_iter().flatten().cloned().flatten().filter_map(|page| {
                let address =
                    mapping.addresses.start + (page * PAGE).checked_sub(mapping.offset)?;
                usize::try_from(address).ok().filter(|_| address < mapping.addresses.end)
            });
            touches.extend(addresses.map(|base| RemoteIoVec { base, len: 1 }));
        }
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
