//! Ranges of files that a VMM maps over its guest's memory file, if it supports that. A snapshot
//! then needs no memory image: its packs are mapped in place, and shared with every other guest
//! that uses their pages.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::pack::PackReader;
use crate::page::PAGE;
use crate::page_map::{self, PageLocation, PageMap};
use crate::{SavedMemory, Shape, TierFile, WorkingSet, files};

/// Each extent uses up to two of a process's 65,530 mappings, and adds some microseconds to its
/// start.
const MAX_EXTENTS: usize = 8192;
/// Where a large guest's memory is split around the hole below 4 GiB.
const FIRST_REGION_PAGES: u64 = (3 << 30) / PAGE;

#[derive(Debug, Default)]
pub struct Extents {
    pub files: Vec<File>,
    pub list: Vec<Extent>,
    /// A tier file that must not be evicted while the extents are mapped.
    pub tier_files: Option<Arc<TierFile>>,
}

/// A mapped range, in bytes. `start` is its offset in the memory file, and `offset` its offset in
/// `file`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub start: u64,
    pub bytes: u64,
    pub file: usize,
    pub offset: u64,
}

impl Extents {
    /// The suffix of extent files' names, which identifies them among a VMM's mappings.
    pub const SUFFIX: &str = ".pages";

    /// Builds the extents for `copy`, a copy of the memory file that holds only the working set.
    pub fn of_working_set(set: &WorkingSet, copy: Arc<TierFile>, shape: Shape) -> Result<Self> {
        let ranges = set
            .pages_of(files::MEMORY)
            .iter()
            .filter(|pages| may_map(pages, shape))
            .take(MAX_EXTENTS);
        let extent = |pages: &Range<u64>| Extent {
            start: pages.start * PAGE,
            bytes: (pages.end - pages.start) * PAGE,
            file: 0,
            offset: pages.start * PAGE,
        };
        Ok(Self {
            files: vec![File::open(&copy.path)?],
            list: ranges.map(extent).collect(),
            tier_files: Some(copy),
        })
    }

    pub(crate) fn take_from(memory: &mut SavedMemory, shape: Shape, check: bool) -> Result<Self> {
        if check {
            memory.replay(|_, _| Ok(()))?;
        }
        let mut this = Self::default();
        let open = |pack| PackReader::open(pack).ok().filter(|reader| !reader.is_compressed());
        let numbers: Vec<_> = (memory.packs.iter())
            .map(|pack| {
                open(pack).map(|reader| {
                    this.files.push(reader.into_file());
                    this.files.len() - 1
                })
            })
            .collect();
        let mut largest_first = std::mem::take(&mut memory.map.0);
        largest_first.sort_by_key(|extent| std::cmp::Reverse(extent.count));
        largest_first.retain(|&page_map::Extent { first, count, location }| {
            let pages = u64::from(first)..u64::from(first) + u64::from(count);
            if let PageLocation::Stored { pack, slot } = location
                && let Some(file) = numbers[pack as usize]
                && may_map(&pages, shape)
                && this.list.len() < MAX_EXTENTS
            {
                this.list.push(Extent {
                    start: pages.start * PAGE,
                    bytes: u64::from(count) * PAGE,
                    file,
                    offset: u64::from(slot) * PAGE,
                });
                return false;
            }
            true
        });
        memory.map = PageMap(largest_first);
        Ok(this)
    }
}

/// Whether an extent may cover `pages`. The first and last page of each memory region must stay
/// mapped from the memory file, so that [`crate::GuestRam`] can find the region.
fn may_map(pages: &Range<u64>, shape: Shape) -> bool {
    [0, FIRST_REGION_PAGES - 1, FIRST_REGION_PAGES, shape.pages() - 1]
        .iter()
        .all(|end| !pages.contains(end))
}
