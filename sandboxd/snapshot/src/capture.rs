//! Decides which of a guest's pages to store. A page that equals the template's is left out, a page
//! of zeros needs no data, and a page that the team has stored before is only referenced.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;

use crate::Ram;
use crate::pack::{Digest, Pack, PackReader, PackWriter, digest};
use crate::page::{PAGE_BYTES, Page};
use crate::page_map::{PageLocation, PageMap};
use crate::scan::{Content, scan};

/// If a snapshot uses less than one part in this many of a pack, it copies those pages instead of
/// keeping the whole pack alive.
const MIN_SHARE: u32 = 8;
pub(crate) const MAX_PACKS: usize = 16;
/// A placeholder index for the pack that is being written, until the packs get their final numbers.
const NEW: u32 = u32::MAX;

/// What backs the pages that the guest hasn't written.
#[derive(Debug)]
pub(crate) enum Mapped {
    Template,
    Snapshot(PageMap, Vec<Arc<Pack>>),
    /// A snapshot that can no longer be read, so every page must be scanned.
    Unknown,
}

#[derive(Debug)]
pub(crate) struct Captured {
    pub map: PageMap,
    pub old_packs: Vec<Arc<Pack>>,
    /// In the snapshot's list of packs, this one follows `old_packs`.
    pub new_pack: Option<PackWriter>,
}

struct Capture {
    pages: BTreeMap<u32, PageLocation>,
    /// A pack that can't be opened has no reader.
    old: Vec<(Arc<Pack>, Option<PackReader>)>,
    writer: PackWriter,
    written: HashMap<Digest, u32>,
}

/// Captures the pages of `ram` that differ from `template`. `find` looks up where the team may
/// already have stored a page with a given digest.
pub(crate) fn capture(
    ram: &dyn Ram,
    template: &File,
    mapped: Mapped,
    find: impl Fn(&Digest) -> Option<(Arc<Pack>, u32)>,
    writer: PackWriter,
) -> Result<Captured> {
    let mut this =
        Capture { pages: BTreeMap::new(), old: Vec::new(), writer, written: HashMap::new() };
    let mut ranges = ram.own_pages()?;
    match mapped {
        Mapped::Template => {}
        Mapped::Snapshot(map, packs) => {
            this.pages.extend(map.pages());
            for pack in packs {
                this.number_of(pack);
            }
        }
        Mapped::Unknown => ranges = ram.all_pages(),
    }

    scan(ram, template, &ranges, |number, page, content| {
        let number = u32::try_from(number)?;
        match content {
            Content::Original => this.pages.remove(&number),
            Content::Zeros => this.pages.insert(number, PageLocation::Zeros),
            Content::Data(digest) => {
                let location = this.location(page, digest, &find)?;
                this.pages.insert(number, location)
            }
        };
        Ok(())
    })?;
    this.compact(ram)
}

impl Capture {
    fn location(
        &mut self,
        page: &Page,
        digest: Digest,
        find: impl Fn(&Digest) -> Option<(Arc<Pack>, u32)>,
    ) -> Result<PageLocation> {
        if let Some((pack, slot)) = find(&digest) {
            // The bytes are compared, so that no damage on disk passes into a new snapshot.
            let (pack, mut stored) = (self.number_of(pack), [[0; PAGE_BYTES]]);
            if let Some(reader) = &mut self.old[pack as usize].1
                && reader.read(slot, &mut stored).is_ok()
                && stored[0] == *page
            {
                return Ok(PageLocation::Stored { pack, slot });
            }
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
        let number =
            self.old.iter().position(|(known, _)| Arc::ptr_eq(known, &pack)).unwrap_or_else(|| {
                let reader = PackReader::open(&pack)
                    .and_then(|reader| reader.digests(&pack).map(|_| reader));
                self.old.push((pack, reader.ok()));
                self.old.len() - 1
            });
        u32::try_from(number).expect("each was opened")
    }

    /// Keeps the most used of the old packs, and copies the pages that are needed from the others
    /// into the new pack.
    fn compact(mut self, ram: &dyn Ram) -> Result<Captured> {
        let mut slots = vec![HashSet::new(); self.old.len()];
        for location in self.pages.values() {
            if let &PageLocation::Stored { pack, slot } = location
                && pack != NEW
            {
                slots[pack as usize].insert(slot);
            }
        }
        let uses: Vec<_> = slots.into_iter().map(|slots| slots.len()).collect();
        let is_worth_keeping = |&pack: &usize| {
            self.old[pack]
                .1
                .as_ref()
                .is_some_and(|reader| uses[pack] >= reader.pages.div_ceil(MIN_SHARE) as usize)
        };
        let mut kept: Vec<_> = (0..self.old.len()).filter(is_worth_keeping).collect();
        kept.sort_by_key(|&pack| std::cmp::Reverse(uses[pack]));
        kept.truncate(MAX_PACKS - 1);

        let (mut pages, mut page) = (std::mem::take(&mut self.pages), [0; PAGE_BYTES]);
        for (&number, location) in &mut pages {
            let number_in_kept = |pack| kept.iter().position(|&old| old == pack as usize);
            if let PageLocation::Stored { pack, .. } = *location
                && pack != NEW
                && number_in_kept(pack).is_none()
            {
                ram.read(number.into(), &mut page)?;
                *location = self.store(&page, digest(&page))?;
            }
            if let PageLocation::Stored { pack, .. } = location {
                *pack = u32::try_from(number_in_kept(*pack).unwrap_or(kept.len()))?;
            }
        }
        Ok(Captured {
            map: PageMap::of(&pages),
            old_packs: kept.iter().map(|&pack| self.old[pack].0.clone()).collect(),
            new_pack: (!self.written.is_empty()).then_some(self.writer),
        })
    }
}
