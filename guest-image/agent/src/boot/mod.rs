//! Sets up the guest's root file system and network when it boots.

mod network;
mod root;

pub use network::connect_network;
pub use root::{Disk, mount_root, set_up_container};
