//! Finds stored pages by their digests, so that a snapshot need not store them again. It is only a
//! hint: whoever uses a page compares its bytes first.

use std::collections::{BTreeMap, HashMap};

use crate::pack::Digest;

/// A team's index covers its newest packs, so its size doesn't follow the number of snapshots.
pub(crate) const MAX_PACKS: usize = 64;
/// This covers 4 GiB of pages, in about 35 MiB.
const MAX_PAGES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct PageIndex {
    /// Each pack's id and number of pages, by a serial number that rises with each pack.
    packs: BTreeMap<u32, (String, usize)>,
    next_serial: u32,
    /// A pack's serial number and a slot, by the first bytes of a digest. The pack may have gone.
    pages: HashMap<u64, (u32, u32)>,
}

fn key(digest: &Digest) -> u64 {
    u64::from_le_bytes(digest.as_chunks().0[0])
}

impl PageIndex {
    /// The id of a pack that may have this page, and the page's slot in it.
    pub fn find(&self, digest: &Digest) -> Option<(&str, u32)> {
        let (serial, slot) = self.pages.get(&key(digest))?;
        Some((&self.packs.get(serial)?.0, *slot))
    }

    /// Oldest first.
    pub fn packs(&self) -> impl Iterator<Item = &String> {
        self.packs.values().map(|(id, _)| id)
    }

    pub fn add(&mut self, pack: &str, digests: &[Digest]) {
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        self.packs.insert(serial, (pack.into(), digests.len()));
        self.pages
            .extend(digests.iter().zip(0..).map(|(digest, slot)| (key(digest), (serial, slot))));
    }

    /// Adds a pack, and forgets the oldest ones that then no longer fit.
    pub fn add_within_limits(&mut self, pack: &str, digests: &[Digest]) {
        let digests = &digests[..digests.len().min(MAX_PAGES)];
        while self.packs.len() >= MAX_PACKS || self.live_pages() + digests.len() > MAX_PAGES {
            self.packs.pop_first();
        }
        self.sweep();
        self.add(pack, digests);
    }

    pub fn remove(&mut self, pack: &str) {
        self.packs.retain(|_, (id, _)| id != pack);
        self.sweep();
    }

    fn live_pages(&self) -> usize {
        self.packs.values().map(|(_, pages)| pages).sum()
    }

    /// Sweeping blocks all of the team's saves, so it waits until a third of the entries are dead.
    fn sweep(&mut self) {
        if self.pages.len() > self.live_pages() * 3 / 2 {
            self.pages.retain(|_, (serial, _)| self.packs.contains_key(serial));
            self.pages.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_packs_and_stops_growing() {
        let (mut index, digest) = (PageIndex::default(), |n: usize| blake3::hash(&n.to_le_bytes()));
        for pack in 0..10 * MAX_PACKS {
            index.add_within_limits(&pack.to_string(), &[digest(pack).into()]);
            assert!(index.pages.len() <= 2 * MAX_PACKS);
        }
        let oldest = 9 * MAX_PACKS;
        assert_eq!(index.find(&digest(oldest).into()), Some((&*oldest.to_string(), 0)));
        assert_eq!(index.find(&digest(oldest - 1).into()), None);
    }
}
