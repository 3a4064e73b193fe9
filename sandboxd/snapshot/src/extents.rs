//! Ranges of files that a VMM maps over its guest's memory file. A snapshot then needs no copy of
//! its memory: its packs are mapped in place, and shared with every other guest that uses their
//! pages.
//!
//! A VMM can read the whole of a file that it maps. So it gets no pack that has pages of an
//! unrelated sandbox, and the pages that it needs from such a pack are copied.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::pack::PackReader;
use crate::page::{PAGE, cut, union};
use crate::page_map::{self, PageLocation, PageMap};
use crate::{Ram, Refused, SavedMemory, Shape, TierFile, WorkingSet, files};

/// Each extent uses up to two of a process's 65,530 mappings, and adds some microseconds to its
/// start and to each of its snapshots.
pub(crate) const MAX_EXTENTS: usize = 4096;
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
    /// Builds the extents for `copy`, a copy of the memory file that holds only the working set.
    pub fn of_working_set(set: &WorkingSet, copy: Arc<TierFile>, shape: Shape) -> Result<Self> {
        let extents =
            Self::of_equal_pages(File::open(&copy.path)?, set.pages_of(files::MEMORY), shape);
        Ok(Self { tier_files: Some(copy), ..extents })
    }

    /// For a file that has these pages of the memory file, at the same offsets.
    pub(crate) fn of_equal_pages(file: File, pages: &[Range<u64>], shape: Shape) -> Self {
        let ends = region_ends(shape);
        let parts = pages.iter().flat_map(|pages| cut(pages.clone(), &ends));
        let extent = |(pages, _): (Range<u64>, _)| Extent {
            start: pages.start * PAGE,
            bytes: (pages.end - pages.start) * PAGE,
            file: 0,
            offset: pages.start * PAGE,
        };
        let list = parts.filter(|part| !part.1).take(MAX_EXTENTS).map(extent).collect();
        Self { files: vec![file], list, tier_files: None }
    }

    /// Adds extents that are mapped over these.
    pub fn cover_with(&mut self, top: Self) {
        let first_file = self.files.len();
        self.list
            .extend(top.list.into_iter().map(|it| Extent { file: first_file + it.file, ..it }));
        self.files.extend(top.files);
    }

    /// Removes from `memory` the pages that can be mapped, and returns them. It verifies the packs
    /// that have not been verified yet. Blocks on disk I/O.
    pub fn take_from(memory: &mut SavedMemory, shape: Shape) -> Result<Self> {
        let uses = memory.map.uses(memory.packs.len());
        let open = |(pack, uses): (&Arc<crate::pack::Pack>, u64)| {
            let reader = PackReader::open(pack)?;
            let may_read = memory.lineage.contains(&pack.id) || uses == u64::from(reader.pages);
            if !may_read || reader.is_compressed() {
                return Ok(None);
            }
            // The pages of a damaged pack are copied, which checks only those that are needed.
            anyhow::Ok(memory.store.verify(pack, &reader).ok().map(|()| reader))
        };
        let damaged = || Refused::Damaged(memory.snapshot.clone());
        let readers: Vec<_> =
            memory.packs.iter().zip(uses).map(open).collect::<Result<_>>().with_context(damaged)?;
        let mut mappable = memory.map.clone();
        mappable.0.retain(|extent| extent.pack().is_some_and(|pack| readers[pack].is_some()));
        let mapped = largest(&mappable, shape, MAX_EXTENTS);
        let this = Self::of_packs(&mapped, readers).with_context(damaged)?;
        memory.map = memory.map.split(&union(mapped.0.iter().map(page_map::Extent::pages))).1;
        Ok(this)
    }

    /// Only the packs that `map` uses need a reader.
    pub(crate) fn of_packs(map: &PageMap, mut readers: Vec<Option<PackReader>>) -> Result<Self> {
        let (mut this, mut opened) = (Self::default(), Vec::new());
        for extent in &map.0 {
            let PageLocation::Stored { pack, slot } = extent.location else {
                continue;
            };
            let file = opened.iter().position(|it| matches!(it, (known, _) if *known == pack));
            let file = file.unwrap_or(opened.len());
            if file == opened.len() {
                let reader = readers[pack as usize].take().filter(|it| !it.is_compressed());
                let reader = reader.context("a pack can't be mapped")?;
                opened.push((pack, reader.pages));
                this.files.push(reader.into_file());
            }
            let [first, count, slot] = [extent.first, extent.count, slot].map(u64::from);
            ensure!(slot + count <= opened[file].1.into(), "a pack has too few pages");
            this.list.push(Extent {
                start: first * PAGE,
                bytes: count * PAGE,
                file,
                offset: slot * PAGE,
            });
        }
        Ok(this)
    }

    /// Its list, without the pages that the guest or its VMM has written.
    pub fn unwritten_in(&self, ram: &impl Ram) -> Result<Vec<Extent>> {
        let written = ram.own_pages()?;
        let parts = self.list.iter().flat_map(|&whole| {
            let pages = whole.start / PAGE..(whole.start + whole.bytes) / PAGE;
            cut(pages, &written).filter(|part| !part.1).map(move |(pages, _)| Extent {
                start: pages.start * PAGE,
                bytes: (pages.end - pages.start) * PAGE,
                offset: whole.offset + (pages.start * PAGE - whole.start),
                ..whole
            })
        });
        Ok(parts.collect())
    }
}

/// The `count` largest parts of `map` that may be mapped.
pub(crate) fn largest(map: &PageMap, shape: Shape, count: usize) -> PageMap {
    let mut extents = map.split(&region_ends(shape)).1.0;
    extents.sort_by_key(|extent| Reverse(extent.count));
    extents.into_iter().take(count).collect()
}

/// The first and last page of each memory region must stay mapped from the memory file, so that
/// [`crate::GuestRam`] can find the region.
fn region_ends(shape: Shape) -> Vec<Range<u64>> {
    union([0, FIRST_REGION_PAGES - 1, FIRST_REGION_PAGES, shape.pages() - 1].map(|it| it..it + 1))
}
