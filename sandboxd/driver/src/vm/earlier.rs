//! The snapshots of a VM that its next one builds on.

use std::sync::Arc;

use sandboxd_snapshot::{Snapshot, SnapshotStore};
use sandboxd_store::Keep;

/// Those that it has by their ids may have been deleted since.
#[derive(Debug, Default)]
pub struct EarlierSnapshots {
    last: Option<String>,
    last_with_memory: Option<String>,
    /// The last of its history, which lasts longer than that of a fork or a diff.
    last_checkpoint: Option<String>,
    /// Keeps the last with memory, once the guest maps pages of its own snapshots. The next one would
    /// otherwise have to store them all again.
    mapped: Option<Arc<Snapshot>>,
    /// Whether the guest may map packs that none of these has.
    pub are_unknown: bool,
}

impl EarlierSnapshots {
    /// For a VM that an earlier daemon has started.
    pub fn unknown() -> Self {
        Self { are_unknown: true, ..Self::default() }
    }

    /// The parent for the next snapshot's memory, or for its disk.
    pub fn parent(&self, store: &SnapshotStore, of: Keep) -> Option<Arc<Snapshot>> {
        let last = if of == Keep::Memory { &self.last_with_memory } else { &self.last };
        last.iter().chain(&self.last_checkpoint).find_map(|id| store.get(id))
    }

    pub fn add(&mut self, snapshot: &Arc<Snapshot>, keep: Keep, is_mapped: bool) {
        self.last = Some(snapshot.id.clone());
        if keep == Keep::Memory {
            (self.last_with_memory, self.are_unknown) = (self.last.clone(), false);
            self.mapped = (is_mapped || self.mapped.is_some()).then(|| snapshot.clone());
        }
    }

    pub fn set_checkpoint(&mut self, id: &str) {
        (self.last_checkpoint, self.are_unknown) = (Some(id.into()), false);
    }
}
