//! Mounts file system images through loop devices. The images are trusted, because only this host's
//! own tools and kernel wrote them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use sandboxd_sys::loop_device;

pub fn open_loop_control() -> Result<File> {
    File::open("/dev/loop-control").context("opening /dev/loop-control, which `modprobe loop` adds")
}

/// A loop device, which the kernel frees once this handle and the last mount are gone.
#[derive(Debug)]
pub struct LoopDevice {
    path: String,
    _open: File,
}

impl LoopDevice {
    /// Attaches `file` to a free device, which is read-only if `file` is. The device uses direct
    /// I/O, because the file system on it has its own cache.
    pub fn of(file: &File) -> Result<Self> {
        let control = open_loop_control()?;
        loop {
            let number = loop_device::find_free(&control).context("finding a free loop device")?;
            let path = format!("/dev/loop{number}");
            let device = File::options().read(true).write(true).open(&path);
            let device = device.with_context(|| format!("opening {path}"))?;
            match loop_device::configure(&device, file) {
                Ok(()) => return Ok(Self { path, _open: device }),
                // Another process took the device first.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                Err(error) => return Err(error).with_context(|| format!("setting up {path}")),
            }
        }
    }

    /// Creates a detached mount. All mounts of one device share their page cache.
    pub fn mount(&self, kind: &str, flags: &[&str]) -> Result<OwnedFd> {
        let create = || {
            let system = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_set_string(&system, "source", &self.path)?;
            flags.iter().try_for_each(|flag| mount::fsconfig_set_flag(&system, *flag))?;
            mount::fsconfig_create(&system)?;
            let attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME;
            mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
        };
        create().with_context(|| format!("mounting {} as {kind}", self.path))
    }
}
