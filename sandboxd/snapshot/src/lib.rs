//! Templates and snapshots on disk, and the memory of the clones that map them. `docs/formats.md`
//! has the layouts.

mod bale;
mod capture;
mod cpu;
mod disk;
mod draft;
mod extents;
mod guest_ram;
mod manifest;
mod mappings;
mod pack;
mod page_map;
mod parcel;
mod pool;
mod saved_memory;
mod scan;
mod shelf;
mod snapshot;
mod template;
#[cfg(test)]
mod tests;
mod working_set;

pub use bale::Bale;
pub use disk::{DiskPaths, Written};
pub use draft::{Draft, MemorySource, Source};
pub use extents::{Extent, Extents};
pub use guest_ram::{GuestRam, Ram};
pub use manifest::{
    Agent, Defaults, Disk, Hypervisor, Isolation, Manifest, Memory, Recipe, Root, Shape,
};
pub use mappings::MemoryUse;
pub use parcel::{Files, Layout, Patch};
pub use pool::{Placed, Pool, Tier, TierKind, TierSettings};
pub use saved_memory::SavedMemory;
pub use shelf::{Shelf, Usage};
pub use snapshot::{Refused, Snapshot};
pub use template::{Template, files};
pub use working_set::WorkingSet;
