//! From the initramfs to a machine with a root file system and a network.

mod network;
mod root;

pub use network::connect_network;
pub use root::{Disk, mount_root, settle_in_container};
