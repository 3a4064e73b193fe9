//! Templates and snapshots on disk, and the memory of the clones that map them. `docs/formats.md`
//! has the layouts.

mod artifact;
mod capture;
mod checkpoint_stream;
mod disk;
mod draft;
mod extents;
pub mod files;
mod flatten;
mod guest_ram;
mod manifest;
mod mappings;
mod memory_use;
mod pack;
mod pack_store;
mod page;
mod page_index;
mod page_map;
mod pool;
mod refused;
mod remap;
mod resize;
mod saved_memory;
mod scan;
mod shared_pages;
mod snapshot;
mod snapshot_store;
mod template;
#[cfg(test)]
mod tests;
mod working_set;

pub use artifact::{Files, Layout, Patch};
pub use checkpoint_stream::CheckpointStream;
pub use disk::{DiskPaths, Written};
pub use draft::{Draft, MemorySource, Source};
pub use extents::{Extent, Extents};
pub use guest_ram::{GuestRam, PackMapping, Ram};
pub use manifest::{
    Agent, Defaults, Disk, Hypervisor, Isolation, Manifest, Memory, Recipe, Root, Shape,
};
pub use memory_use::MemoryUse;
pub use pack::MappedFile;
pub use pool::{Tier, TierFile, TierKind, TierPool, TierSettings};
pub use refused::Refused;
pub use remap::{Remap, RemapThresholds};
pub use saved_memory::SavedMemory;
pub use shared_pages::SharedPages;
pub use snapshot::Snapshot;
pub use snapshot_store::{SnapshotStore, Usage};
pub use template::Template;
pub use working_set::WorkingSet;
