//! Which pages of a guest differ from its template, and where each of them is stored.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PageMap(pub Vec<Extent>);

impl PageMap {
    pub fn of(pages: &BTreeMap<u32, PageLocation>) -> Self {
        let mut extents: Vec<Extent> = Vec::new();
        for (&page, &location) in pages {
            match extents.last_mut() {
                Some(last)
                    if last.first + last.count == page
                        && last.location.plus(last.count) == location =>
                {
                    last.count += 1;
                }
                _ => extents.push(Extent { first: page, count: 1, location }),
            }
        }
        Self(extents)
    }

    pub fn pages(&self) -> impl Iterator<Item = (u32, PageLocation)> {
        self.0.iter().flat_map(|extent| {
            (0..extent.count).map(|n| (extent.first + n, extent.location.plus(n)))
        })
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
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_map_reads_back(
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
            let map = PageMap::decode(&PageMap::of(&pages).encode(), 40, 2).unwrap();
            prop_assert_eq!(map.pages().collect::<BTreeMap<_, _>>(), pages);
        }

        #[test]
        fn whatever_is_accepted_stays_inside_the_guest(
            fields in prop::collection::vec(prop_oneof![0..9_u32, Just(u32::MAX)], 0..9),
        ) {
            let bytes: Vec<_> = fields.into_iter().flat_map(u32::to_le_bytes).collect();
            if let Ok(map) = PageMap::decode(&bytes, 10, 3) {
                prop_assert!(map.pages().all(|(page, _)| page < 10));
            }
        }
    }
}
