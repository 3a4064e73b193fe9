//! Finds the pages that a frozen process can give up, and reads them.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, VmFlags};
use sandboxd_sys::pagemap;

use crate::{PAGE, PAGE_BYTES};

type Page = [u8; PAGE_BYTES];

const ZEROS: Page = [0; PAGE_BYTES];
const BATCH_BYTES: u64 = 256 << 10;
/// Where the kernel has no quick scan, listing a larger mapping would take many seconds.
const MAX_MAPPING_BYTES: u64 = 1 << 40;
/// Of the lists of all processes' mappings, which is some 80,000 of those.
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// The pages of these mappings can't be discarded, or wouldn't come back by a plain write.
const SPECIAL: VmFlags = VmFlags::LO
    .union(VmFlags::IO)
    .union(VmFlags::PF)
    .union(VmFlags::HT)
    .union(VmFlags::UM)
    .union(VmFlags::UW);

/// How much more may be read of a jail. Processes can share one address space, and so seem to hold
/// any multiple of the jail's memory.
#[derive(Debug)]
pub struct Budget {
    listing_bytes: u64,
    page_bytes: u64,
}

impl Budget {
    pub fn new(page_bytes: u64) -> Self {
        Self { listing_bytes: MAX_LISTING_BYTES, page_bytes }
    }
}

#[derive(Debug)]
pub struct AddressSpace {
    pub memory: File,
    thread: u32,
    pagemap: File,
    mappings: Vec<MemoryMap>,
}

/// The address ranges that a process can discard.
#[derive(Debug, Default)]
pub struct Discardable {
    /// These have all the pages that were visited, and no page that must stay.
    pub if_saved: Vec<Range<u64>>,
    /// These would read as they do now, with nothing saved.
    pub zeros: Vec<Range<u64>>,
}

impl AddressSpace {
    pub fn of(thread: u32, budget: &mut Budget) -> Result<Self> {
        let (path, mut smaps) = (|name| format!("/proc/{thread}/{name}"), Vec::new());
        File::open(path("smaps"))?.take(budget.listing_bytes + 1).read_to_end(&mut smaps)?;
        let left = budget.listing_bytes.checked_sub(smaps.len() as u64);
        budget.listing_bytes = left.context("its processes have too many mappings")?;
        // A container chooses the names of its files, which may not be UTF-8.
        let smaps = String::from_utf8_lossy(&smaps);
        Ok(Self {
            memory: File::options().read(true).write(true).open(path("mem"))?,
            thread,
            pagemap: File::open(path("pagemap"))?,
            mappings: MemoryMaps::from_read(smaps.as_bytes())?.0,
        })
    }

    /// Whether the kernel may be reading a file into its memory although it is frozen.
    pub fn has_asynchronous_io(&self) -> bool {
        self.mappings.iter().any(|mapping| match &mapping.pathname {
            MMapPath::Path(path) => {
                let path = path.to_string_lossy();
                path.starts_with("/[aio]") || path.starts_with("anon_inode:[io_uring]")
            }
            _ => false,
        })
    }

    pub fn syscall_instruction(&self) -> Option<u64> {
        crate::inject::find_syscall_instruction(self.mappings.iter(), &self.memory)
    }

    /// Calls `visit` with each page that only this process has, unless it would read the same after
    /// being discarded. The page at `kept` stays. `constant` is a file that never changes.
    ///
    /// Pages that a fork has left shared stay too, since each process would get its own copy back.
    pub fn visit_private(
        &self,
        kept: Option<u64>,
        constant: Option<&Path>,
        budget: &mut Budget,
        mut visit: impl FnMut(u64, &Page) -> Result<()>,
    ) -> Result<Discardable> {
        let (mut found, mut pages) = (Discardable::default(), Vec::new());
        for mapping in self.mappings.iter().filter(|mapping| has_own_pages(mapping)) {
            let (start, end) = mapping.address;
            let anonymous = pagemap::anonymous_ranges(&self.pagemap, start..end)?;
            if !anonymous.first().is_some_and(|range| self.can_write(range.start)) {
                continue;
            }
            let (backing, mut staying) = (self.backing(mapping, constant)?, Vec::new());
            for batch in anonymous.into_iter().flat_map(batches) {
                let mut own = Vec::new();
                for (address, entry) in pagemap::entries(&self.pagemap, batch)? {
                    let is_kept = kept.is_some_and(|kept| kept / PAGE == address / PAGE);
                    let is_own = entry.is_present() && entry.is_exclusive() && !is_kept;
                    add_page(if is_own { &mut own } else { &mut staying }, address);
                }
                for range in own {
                    let left = budget.page_bytes.checked_sub(range.end - range.start);
                    budget.page_bytes = left.context("its processes share an address space")?;
                    pages.resize(usize::try_from((range.end - range.start) / PAGE)?, ZEROS);
                    self.memory.read_exact_at(pages.as_flattened_mut(), range.start)?;
                    for (address, page) in range.step_by(PAGE_BYTES).zip(&pages) {
                        match *page == ZEROS && backing.has_zeros_at(address) {
                            true => add_page(&mut found.zeros, address),
                            false => visit(address, page)?,
                        }
                    }
                }
            }
            found.if_saved.extend(without(start..end, &staying));
        }
        Ok(found)
    }

    /// A kernel may be set to refuse writes to read-only memory, even from root.
    fn can_write(&self, address: u64) -> bool {
        let mut byte = [0];
        self.memory.read_exact_at(&mut byte, address).is_ok()
            && self.memory.write_all_at(&byte, address).is_ok()
    }

    fn backing(&self, mapping: &MemoryMap, constant: Option<&Path>) -> Result<Backing> {
        let (start, end) = mapping.address;
        Ok(match &mapping.pathname {
            MMapPath::Path(path) if Some(path.as_path()) == constant => {
                let file =
                    File::open(format!("/proc/{}/map_files/{start:x}-{end:x}", self.thread))?;
                Backing::Constant { file, start, offset: mapping.offset }
            }
            _ if mapping.inode == 0 => Backing::Zeros,
            _ => Backing::Unknown,
        })
    }
}

/// What a mapping reads as where the process has no page of its own.
enum Backing {
    Zeros,
    Constant { file: File, start: u64, offset: u64 },
    Unknown,
}

impl Backing {
    fn has_zeros_at(&self, address: u64) -> bool {
        match self {
            Self::Zeros => true,
            Self::Constant { file, start, offset } => {
                let mut page = ZEROS;
                file.read_exact_at(&mut page, offset + (address - start)).is_ok() && page == ZEROS
            }
            Self::Unknown => false,
        }
    }
}

fn has_own_pages(mapping: &MemoryMap) -> bool {
    mapping.perms.contains(MMPermissions::PRIVATE)
        && mapping.extension.map.get("Anonymous").is_some_and(|&bytes| bytes > 0)
        && !mapping.extension.vm_flags.intersects(SPECIAL)
        && mapping.pathname != MMapPath::Vdso
        && mapping.address.1 - mapping.address.0 <= MAX_MAPPING_BYTES
}

fn batches(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let starts = (0..).map(move |number| range.start + number * BATCH_BYTES);
    starts.take_while(move |&at| at < range.end).map(move |at| at..range.end.min(at + BATCH_BYTES))
}

fn add_page(ranges: &mut Vec<Range<u64>>, address: u64) {
    match ranges.last_mut() {
        Some(last) if last.end == address => last.end += PAGE,
        _ => ranges.push(address..address + PAGE),
    }
}

/// The parts of `whole` that lie outside the ascending `gaps`.
fn without(whole: Range<u64>, gaps: &[Range<u64>]) -> Vec<Range<u64>> {
    let starts = [whole.start].into_iter().chain(gaps.iter().map(|gap| gap.end));
    let ends = gaps.iter().map(|gap| gap.start).chain([whole.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|part| !part.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_page_is_discarded_exactly_when_it_need_not_stay(
            staying in prop::collection::btree_set(3..200_u64, 0..200),
        ) {
            let mut gaps = Vec::new();
            staying.iter().for_each(|page| add_page(&mut gaps, page * PAGE));
            let parts = without(3 * PAGE..200 * PAGE, &gaps).into_iter().flat_map(batches);
            let pages = parts.flat_map(|part| part.step_by(PAGE_BYTES)).map(|at| at / PAGE);
            let expected = (3..200).filter(|page| !staying.contains(page));
            prop_assert_eq!(pages.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        }
    }
}
