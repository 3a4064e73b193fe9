//! A guest's storage: read-only erofs bases that are mapped through virtio-pmem with DAX, and the
//! writable disk that lies over them.

mod erofs;
mod ext4;
pub mod qcow2;
pub mod sparse;
pub mod tool;

pub use erofs::{PMEM_ALIGNMENT, build_base, write_erofs};
pub use ext4::{Growth, create_disk};
