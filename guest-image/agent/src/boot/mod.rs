//! Sets up the guest's file systems, kernel modules and network when it boots.

mod disk_folders;
mod grow;
mod image;
mod modules;
mod network;
mod partitions;
mod root;

use std::ffi::CString;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

pub use self::image::adapt_image;
pub use self::network::connect_network;
pub use self::root::{Disk, PendingRoot, mount_image, prepare, set_up_container};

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

/// Writes a new file in place of any old one. Opening the old one would have overlayfs copy it, and
/// wait for the disk.
fn replace_file(path: &str, content: &[u8]) -> std::io::Result<()> {
    let draft = format!("{path}.new");
    std::fs::write(&draft, content)?;
    std::fs::rename(draft, path)
}
