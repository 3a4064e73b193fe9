//! Decides which of a running guest's own pages to replace by those that a snapshot has stored.
//!
//! A page that is mapped from a pack becomes the guest's own again only when it is written. So the
//! kernel's copy-on-write tracks all writes, whether a vCPU or a device makes them, and the next
//! snapshot reads nothing else. The guest also shares those pages with its forks.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;

use crate::capture::Captured;
use crate::extents::{MAX_EXTENTS, largest};
use crate::pack::{Pack, PackReader};
use crate::page::{PAGE, cut, union};
use crate::page_map::{Extent, PageMap};
use crate::{Extents, PackMapping, Shape};

/// A shorter run is quicker to compare at each snapshot than to keep as a mapping.
const LEAST_RUN_PAGES: u32 = 4;

/// How many bytes make it worth the time.
#[derive(Clone, Copy, Debug)]
pub struct RemapThresholds {
    /// Of pages that earlier snapshots have stored, and that the guest has not changed since.
    pub unchanged_bytes: u64,
    /// Of new pages too, for which the guest must stay stopped until they are synced.
    pub all_bytes: u64,
}

impl Default for RemapThresholds {
    fn default() -> Self {
        Self { unchanged_bytes: 4 << 20, all_bytes: 64 << 20 }
    }
}

/// It holds only for as long as the guest stays stopped.
#[derive(Debug)]
pub struct Remap {
    /// Whether it maps the snapshot's new pack. The kernel forgets pages that it fails to write, so
    /// the guest may depend on those only when the snapshot is committed.
    pub needs_commit: bool,
    map: PageMap,
    packs: Vec<Arc<Pack>>,
}

impl Remap {
    /// `packs` are all the snapshot's, and `mappings` is the number of extents that the guest has.
    pub(crate) fn plan(
        captured: &Captured,
        packs: Vec<Arc<Pack>>,
        mappings: usize,
        shape: Shape,
        least: RemapThresholds,
    ) -> Option<Self> {
        let stale = union(captured.stale.iter().map(|it| it.pages.clone()));
        let choose = |needs_commit, least_bytes| {
            let mut map = captured.unmapped.clone();
            map.0.retain(|it| {
                (it.count >= LEAST_RUN_PAGES || cut(it.pages(), &stale).any(|part| part.1))
                    && (needs_commit || it.pack() != Some(captured.old_packs.len()))
            });
            let map = largest(&map, shape, (2 * MAX_EXTENTS).saturating_sub(mappings));
            (map.page_count() * PAGE >= least_bytes
                && pinned_bytes(&captured.stale, &map) <= shape.memory_bytes())
            .then_some((needs_commit, map))
        };
        let (needs_commit, map) =
            choose(true, least.all_bytes).or_else(|| choose(false, least.unchanged_bytes))?;
        Some(Self { needs_commit, map, packs })
    }

    /// Blocks on disk I/O.
    pub fn open(self) -> Result<Extents> {
        Extents::of_packs(
            &self.map,
            self.packs.iter().map(|it| PackReader::open(it).ok()).collect(),
        )
    }
}

/// One mapped page keeps the whole of a deleted pack on disk, where no quota sees it. So a guest
/// that would keep more than the size of its memory in that way is given no further packs.
fn pinned_bytes(stale: &[PackMapping], replaced: &PageMap) -> u64 {
    let replaced = union(replaced.0.iter().map(Extent::pages));
    let staying = stale.iter().filter(|it| cut(it.pages.clone(), &replaced).any(|part| !part.1));
    staying.map(|it| it.file).collect::<HashSet<_>>().iter().map(|file| file.bytes).sum()
}
