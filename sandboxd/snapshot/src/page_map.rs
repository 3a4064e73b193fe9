//! Which pages of a guest differ from its template, and where each of them is stored.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::page::{cut, union};

const ZEROS: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageLocation {
    Zeros,
    /// `pack` is an index into the snapshot's list of packs, and `slot` is the page's index in that
    /// pack.
    Stored {
        pack: u32,
        slot: u32,
    },
}

/// Consecutive pages that are all zeros, or are stored consecutively in one pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub first: u32,
    pub count: u32,
    pub location: PageLocation,
}

impl PageLocation {
    pub fn plus(self, pages: u32) -> Self {
        match self {
            Self::Zeros => Self::Zeros,
            Self::Stored { pack, slot } => Self::Stored { pack, slot: slot.wrapping_add(pages) },
        }
    }
}

impl Extent {
    pub fn pages(&self) -> Range<u64> {
        u64::from(self.first)..u64::from(self.first) + u64::from(self.count)
    }

    pub fn pack(&self) -> Option<usize> {
        match self.location {
            PageLocation::Zeros => None,
            PageLocation::Stored { pack, .. } => Some(pack as usize),
        }
    }

    fn part(&self, pages: Range<u64>) -> Self {
        let [first, end] =
            [pages.start, pages.end].map(|page| u32::try_from(page).expect("it is inside"));
        Self { first, count: end - first, location: self.location.plus(first - self.first) }
    }
}

/// Its extents rise, and don't overlap. No method's time follows the number of pages.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PageMap(pub Vec<Extent>);

/// The extents may come in any order.
impl FromIterator<Extent> for PageMap {
    fn from_iter<I: IntoIterator<Item = Extent>>(extents: I) -> Self {
        let (mut extents, mut map) = (Vec::from_iter(extents), Self::default());
        extents.sort_by_key(|extent| extent.first);
        extents.into_iter().for_each(|extent| map.push(extent));
        map
    }
}

impl PageMap {
    /// Adds pages that lie after all others.
    pub fn push(&mut self, next: Extent) {
        match self.0.last_mut() {
            Some(last)
                if last.first + last.count == next.first
                    && last.location.plus(last.count) == next.location =>
            {
                last.count += next.count;
            }
            _ => self.0.push(next),
        }
    }

    pub fn get(&self, page: u32) -> Option<PageLocation> {
        let extent = self.0[..self.0.partition_point(|extent| extent.first <= page)].last()?;
        (page - extent.first < extent.count).then(|| extent.location.plus(page - extent.first))
    }

    pub fn page_count(&self) -> u64 {
        self.0.iter().map(|extent| u64::from(extent.count)).sum()
    }

    /// Its parts that lie inside the rising `ranges`, and those that lie outside.
    pub fn split(&self, ranges: &[Range<u64>]) -> (Self, Self) {
        let (mut inside, mut outside) = (Self::default(), Self::default());
        for extent in &self.0 {
            for (pages, is_inside) in cut(extent.pages(), ranges) {
                if is_inside { &mut inside } else { &mut outside }.push(extent.part(pages));
            }
        }
        (inside, outside)
    }

    /// How many different pages of each of so many packs it uses.
    pub fn uses(&self, packs: usize) -> Vec<u64> {
        let mut slots = vec![Vec::new(); packs];
        for extent in &self.0 {
            if let PageLocation::Stored { pack, slot } = extent.location
                && let Some(slots) = slots.get_mut(pack as usize)
            {
                slots.push(u64::from(slot)..u64::from(slot) + u64::from(extent.count));
            }
        }
        slots
            .into_iter()
            .map(|slots| union(slots).iter().map(|it| it.end - it.start).sum())
            .collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields = self.0.iter().flat_map(|&Extent { first, count, location }| match location {
            PageLocation::Zeros => [first, count, ZEROS, 0],
            PageLocation::Stored { pack, slot } => [first, count, pack, slot],
        });
        fields.flat_map(u32::to_le_bytes).collect()
    }

    /// Decodes a map, and checks it against the guest's number of `pages` and the snapshot's number
    /// of `packs`.
    pub fn decode(bytes: &[u8], pages: u64, packs: usize) -> Result<Self> {
        let (records, rest) = bytes.as_chunks::<16>();
        ensure!(rest.is_empty(), "it is cut short");
        let (mut extents, mut end) = (Vec::new(), 0);
        for record in records {
            let [first, count, pack, slot] =
                std::array::from_fn(|n| u32::from_le_bytes(record.as_chunks().0[n]));
            ensure!(u64::from(first) >= end, "its extents overlap");
            end = u64::from(first) + u64::from(count);
            ensure!(end <= pages, "an extent lies outside the guest's memory");
            ensure!(pack == ZEROS || (pack as usize) < packs, "an extent names no pack");
            let location = if pack == ZEROS {
                PageLocation::Zeros
            } else {
                PageLocation::Stored { pack, slot }
            };
            extents.push(Extent { first, count, location });
        }
        Ok(Self(extents))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pages_of(map: &PageMap) -> BTreeMap<u32, PageLocation> {
        (0..50).filter_map(|page| Some((page, map.get(page)?))).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_map_reads_back_and_splits(
            ranges in prop::collection::vec((0..40_u64, 1..6_u64), 0..8),
            stored in prop::collection::btree_map(0..40_u32, prop::option::of((0..2_u32, 0..2_u32)), 0..40),
        ) {
            let location = |page, stored: Option<(u32, u32)>| {
                stored.map_or(PageLocation::Zeros, |(pack, shift)| PageLocation::Stored {
                    pack,
                    slot: page + shift,
                })
            };
            let pages: BTreeMap<_, _> =
                stored.into_iter().map(|(page, stored)| (page, location(page, stored))).collect();
            let extents = pages.iter().map(|(&first, &location)| Extent { first, count: 1, location });
            let map = PageMap::decode(&extents.rev().collect::<PageMap>().encode(), 40, 2).unwrap();
            prop_assert_eq!(&pages_of(&map), &pages);

            let ranges: Vec<_> = ranges.into_iter().map(|(at, count)| at..at + count).collect();
            let is_inside = |page: u32| ranges.iter().any(|it| it.contains(&page.into()));
            let (inside, outside) = map.split(&union(ranges.clone()));
            let expected = pages.into_iter().partition(|(page, _)| is_inside(*page));
            prop_assert_eq!((pages_of(&inside), pages_of(&outside)), expected);
        }

        #[test]
        fn whatever_is_accepted_stays_inside_the_guest(
            fields in prop::collection::vec(prop_oneof![0..9_u32, Just(u32::MAX)], 0..9),
        ) {
            let bytes: Vec<_> = fields.into_iter().flat_map(u32::to_le_bytes).collect();
            if let Ok(map) = PageMap::decode(&bytes, 10, 3) {
                prop_assert!(map.0.iter().all(|extent| extent.pages().end <= 10));
            }
        }
    }
}
