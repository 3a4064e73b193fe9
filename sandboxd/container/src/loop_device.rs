//! Mounts file system images through loop devices. The images are trusted, because only this host's
//! own tools and kernel wrote them.
#![expect(unsafe_code, reason = "the loop driver's ioctls have no safe wrapper")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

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
        // SAFETY: the struct has only integers, for which zero is valid.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = file.as_raw_fd().cast_unsigned();
        config.block_size = 4096;
        config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
        loop {
            // SAFETY: this request takes no argument.
            let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE.into()) };
            if number < 0 {
                return Err(io::Error::last_os_error()).context("finding a free loop device");
            }
            let path = format!("/dev/loop{number}");
            let device = File::options().read(true).write(true).open(&path);
            let device = device.with_context(|| format!("opening {path}"))?;
            // SAFETY: the kernel reads one `loop_config`.
            if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE.into(), &raw const config) }
                == 0
            {
                return Ok(Self { path, _open: device });
            }
            match io::Error::last_os_error() {
                // Another process took the device first.
                error if error.kind() == io::ErrorKind::ResourceBusy => {}
                error => return Err(error).with_context(|| format!("setting up {path}")),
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
