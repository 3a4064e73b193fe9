//! Sets up the guest's file systems, kernel modules and network when it boots.

mod disk_folders;
mod grow;
mod modules;
mod network;
mod root;

use std::ffi::CString;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

pub use self::network::connect_network;
pub use self::root::{Disk, mount_image, mount_root, set_up_container};

/// The flags of a file system that has neither programs nor devices.
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Creates `target` if it is missing.
pub fn mount(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &str,
) -> Result<()> {
    std::fs::create_dir_all(target).with_context(|| format!("creating {target}"))?;
    rustix::mount::mount(source, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("mounting {source} on {target}"))
}

/// Whether the kernel's command line has this parameter. Linux passes those that it doesn't know to
/// init, as variables.
pub fn has_parameter(name: &str) -> bool {
    std::env::var_os(name).is_some()
}
