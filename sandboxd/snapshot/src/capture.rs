//! Decides which of a guest's pages to store. A page that equals the template's is left out, a page
//! of zeros needs no data, and a page that the team has stored before is only referenced.
//!
//! A page that the guest maps from a pack and has not written is not even read, so the work follows
//! what the guest has written since its pages were last mapped.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::pack::{Digest, Pack, PackReader, PackWriter, digest};
use crate::pack_store::PackStore;
use crate::page::{PAGE_BYTES, Page, union};
use crate::page_map::{Extent, PageLocation, PageMap};
use crate::scan::{Content, scan};
use crate::{MappedFile, PackMapping, Ram, SavedMemory};

/// If a snapshot uses less than one part in this many of a pack, it copies those pages instead of
/// keeping the whole pack alive.
const MIN_SHARE: u32 = 8;
pub(crate) const MAX_PACKS: usize = 16;
/// A placeholder index for the pack that is being written, until the packs get their final numbers.
const NEW: u32 = u32::MAX;

/// What the guest's memory file holds.
#[derive(Debug)]
pub(crate) enum MemoryFile {
    Template,
    Image(Box<SavedMemory>),
    /// The image of a snapshot that can no longer be read, so every page must be scanned.
    Unknown,
}

/// What a snapshot can refer to instead of storing it.
pub(crate) struct Earlier<'a, F> {
    pub store: &'a PackStore,
    pub template: &'a File,
    pub memory_file: MemoryFile,
    pub parent: Option<SavedMemory>,
    /// Looks up where the team may have stored a page with a given digest. Without it, the snapshot
    /// refers only to pages that its clones can map.
    pub find: Option<F>,
}

#[derive(Debug)]
pub(crate) struct Captured {
    pub map: PageMap,
    pub old_packs: Vec<Arc<Pack>>,
    /// In the snapshot's list of packs, this one follows `old_packs`.
    pub new_pack: Option<PackWriter>,
    /// Those of `old_packs` that the guest or its ancestors have written.
    pub lineage: Vec<String>,
    /// The pages that had to be read, and that the guest could map from the snapshot's packs.
    pub unmapped: PageMap,
    /// The guest's mappings of files that this snapshot doesn't keep.
    pub stale: Vec<PackMapping>,
}

struct OldPack {
    pack: Arc<Pack>,
    /// A pack that can't be opened has none.
    reader: Option<Arc<PackReader>>,
    file: Option<MappedFile>,
    is_in_lineage: bool,
}

impl OldPack {
    fn can_be_mapped(&self) -> bool {
        self.is_in_lineage && self.reader.as_ref().is_some_and(|reader| !reader.is_compressed())
    }
}

struct Capture<'a> {
    store: &'a PackStore,
    old: Vec<OldPack>,
    writer: PackWriter,
    written: HashMap<Digest, u32>,
}

/// Captures the pages of `ram` that differ from the template.
pub(crate) fn capture(
    ram: &dyn Ram,
    earlier: Earlier<impl Fn(&Digest) -> Option<(Arc<Pack>, u32)>>,
    writer: PackWriter,
) -> Result<Captured> {
    let Earlier { store, template, memory_file, parent, find } = earlier;
    let mut this = Capture { store, old: Vec::new(), writer, written: HashMap::new() };
    let parent = parent.map(|parent| this.adopt(parent)).unwrap_or_default();
    let (mut to_scan, mut unwritten) = (ram.own_pages()?, Vec::new());
    match memory_file {
        MemoryFile::Template => {}
        MemoryFile::Image(image) => {
            let hidden = union(ram.pack_mappings().iter().map(|it| it.pages.clone()));
            unwritten = this.adopt(*image).split(&hidden).1.0;
        }
        MemoryFile::Unknown => to_scan = ram.all_pages(),
    }
    let own_ranges = to_scan.len();
    for mapping in ram.pack_mappings() {
        match this.extent_of(mapping) {
            Some(extent) => unwritten.push(extent),
            None => to_scan.push(mapping.pages.clone()),
        }
    }
    if to_scan.len() > own_ranges {
        to_scan = within_regions(union(to_scan), ram);
    }

    let is_usable = |old: &&OldPack| find.is_some() || old.can_be_mapped();
    let readers: Vec<_> =
        this.old.iter().map(|old| Some(old).filter(is_usable)?.reader.clone()).collect();
    let find_unchanged = |number: u64, page: &Page| {
        parent.get(number.try_into().ok()?).filter(|location| match *location {
            PageLocation::Stored { pack, slot } => {
                readers[pack as usize].as_ref().is_some_and(|it| it.has(slot, page))
            }
            PageLocation::Zeros => false,
        })
    };
    let mut changed = PageMap::default();
    scan(ram, template, &to_scan, find_unchanged, |number, page, content| {
        let location = match content {
            Content::Original => return Ok(()),
            Content::Known(location) => location,
            Content::New(digest) => this.location(page, digest, find.as_ref())?,
        };
        changed.push(Extent { first: number.try_into()?, count: 1, location });
        Ok(())
    })?;
    let unwritten = PageMap::from_iter(unwritten).split(&to_scan).1;
    this.compact(unwritten.0.into_iter().chain(changed.0).collect(), ram, &to_scan)
}

/// One read can't span two of a guest's regions.
fn within_regions(ranges: Vec<Range<u64>>, ram: &dyn Ram) -> Vec<Range<u64>> {
    let regions = ram.all_pages();
    ranges.into_iter().flat_map(|range| crate::page::cut(range, &regions)).map(|it| it.0).collect()
}

impl Capture<'_> {
    /// Returns its map, with this capture's numbers for the packs.
    fn adopt(&mut self, memory: SavedMemory) -> PageMap {
        let numbers: Vec<_> = memory.packs.into_iter().map(|pack| self.number_of(pack)).collect();
        self.old.iter_mut().for_each(|it| it.is_in_lineage |= memory.lineage.contains(&it.pack.id));
        let mut map = memory.map;
        for extent in &mut map.0 {
            if let PageLocation::Stored { pack, .. } = &mut extent.location {
                *pack = numbers[*pack as usize];
            }
        }
        map
    }

    /// A VMM can map what it likes, so this believes it only about the packs that it was given.
    fn extent_of(
        &mut self,
        PackMapping { pages, pack, slot, file }: &PackMapping,
    ) -> Option<Extent> {
        let (old, pack) = self.old.iter_mut().zip(0..).find(|(old, _)| old.pack.id == *pack)?;
        let count = pages.end - pages.start;
        old.reader
            .as_ref()
            .filter(|reader| old.file == Some(*file) && slot + count <= reader.pages.into())?;
        old.is_in_lineage = true;
        let location = PageLocation::Stored { pack, slot: (*slot).try_into().ok()? };
        Some(Extent {
            first: pages.start.try_into().ok()?,
            count: count.try_into().ok()?,
            location,
        })
    }

    fn location(
        &mut self,
        page: &Page,
        digest: Digest,
        find: Option<impl Fn(&Digest) -> Option<(Arc<Pack>, u32)>>,
    ) -> Result<PageLocation> {
        if let Some((pack, slot)) = find.and_then(|find| find(&digest))
            && let pack = self.number_of(pack)
            && self.old[pack as usize].reader.as_ref().is_some_and(|it| it.has(slot, page))
        {
            return Ok(PageLocation::Stored { pack, slot });
        }
        self.store(page, digest)
    }

    fn store(&mut self, page: &Page, digest: Digest) -> Result<PageLocation> {
        let slot = match self.written.get(&digest) {
            Some(&slot) => slot,
            None => self.writer.push(page, digest)?,
        };
        self.written.insert(digest, slot);
        Ok(PageLocation::Stored { pack: NEW, slot })
    }

    fn number_of(&mut self, pack: Arc<Pack>) -> u32 {
        let known = self.old.iter().position(|known| Arc::ptr_eq(&known.pack, &pack));
        let number = known.unwrap_or_else(|| {
            let reader = self.store.open_with_valid_digests(&pack).ok().map(Arc::new);
            let file = reader.as_ref().and_then(|reader| reader.identity().ok());
            self.old.push(OldPack { pack, reader, file, is_in_lineage: false });
            self.old.len() - 1
        });
        u32::try_from(number).expect("each was opened")
    }

    /// Keeps the most used of the old packs, and copies the pages that are needed from the others
    /// into the new pack.
    fn compact(
        mut self,
        pages: PageMap,
        ram: &dyn Ram,
        scanned: &[Range<u64>],
    ) -> Result<Captured> {
        let uses = pages.uses(self.old.len());
        let is_worth_keeping = |&pack: &usize| {
            let reader = self.old[pack].reader.as_ref();
            reader.is_some_and(|reader| uses[pack] >= reader.pages.div_ceil(MIN_SHARE).into())
        };
        let mut kept: Vec<_> = (0..self.old.len()).filter(is_worth_keeping).collect();
        kept.sort_by_key(|&pack| std::cmp::Reverse(uses[pack]));
        kept.truncate(MAX_PACKS - 1);

        let number_in_kept = |pack| kept.iter().position(|&old| old == pack as usize);
        let (mut map, mut page) = (PageMap::default(), [0; PAGE_BYTES]);
        for extent in pages.0 {
            match extent.location {
                PageLocation::Stored { pack, .. }
                    if pack != NEW && number_in_kept(pack).is_none() =>
                {
                    for first in extent.first..extent.first + extent.count {
                        ram.read(first.into(), &mut page)?;
                        map.push(Extent {
                            first,
                            count: 1,
                            location: self.store(&page, digest(&page))?,
                        });
                    }
                }
                _ => map.push(extent),
            }
        }
        for extent in &mut map.0 {
            if let PageLocation::Stored { pack, .. } = &mut extent.location {
                *pack = u32::try_from(number_in_kept(*pack).unwrap_or(kept.len()))?;
            }
        }

        let kept: Vec<_> = kept.iter().map(|&pack| &self.old[pack]).collect();
        let barred: HashSet<_> = (0..kept.len()).filter(|&it| !kept[it].can_be_mapped()).collect();
        let mut unmapped = map.split(scanned).0;
        unmapped.0.retain(|extent| extent.pack().is_some_and(|pack| !barred.contains(&pack)));
        let is_stale = |mapping: &&PackMapping| kept.iter().all(|it| it.file != Some(mapping.file));
        Ok(Captured {
            stale: ram.pack_mappings().iter().filter(is_stale).cloned().collect(),
            map,
            unmapped,
            lineage: kept
                .iter()
                .filter(|it| it.is_in_lineage)
                .map(|it| it.pack.id.clone())
                .collect(),
            old_packs: kept.iter().map(|old| old.pack.clone()).collect(),
            new_pack: (!self.written.is_empty()).then_some(self.writer),
        })
    }
}
