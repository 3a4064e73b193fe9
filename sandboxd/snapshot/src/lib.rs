//! A template on disk, and the memory of the clones that map it. `docs/formats.md` has the layout.

mod manifest;
mod mappings;
mod template;
mod working_set;

pub use manifest::{Agent, Defaults, Disk, Hypervisor, Manifest, Memory, Shape};
pub use mappings::MemoryUse;
pub use template::{Template, files};
pub use working_set::WorkingSet;
