//! Operations on mounts and file systems.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::check;

/// Makes a detached mount ID-mapped, by the mappings of `user_namespace`.
pub fn set_mount_idmap(mount: impl AsFd, user_namespace: impl AsFd) -> io::Result<()> {
    let user_namespace = user_namespace.as_fd().as_raw_fd().cast_unsigned().into();
    set_mount_attributes(mount, libc::MOUNT_ATTR_IDMAP, user_namespace)
}

/// Keeps a detached mount's files from being run or opened as devices, and perhaps from changing.
pub fn restrict_detached_mount(mount: impl AsFd, is_read_only: bool) -> io::Result<()> {
    let inert = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
    set_mount_attributes(mount, inert | if is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 }, 0)
}

fn set_mount_attributes(mount: impl AsFd, attr_set: u64, userns_fd: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the kernel reads an empty string and `size` bytes of `attributes`.
    let result = unsafe {
        let at = libc::AT_EMPTY_PATH;
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at, &raw const attributes, size)
    };
    check(result).map(drop)
}

/// Writes the journal of the ext4 file system that holds `file` to its final place, and empties it.
pub fn checkpoint_ext4_journal(file: impl AsFd) -> io::Result<()> {
    // From linux/ext4.h.
    const EXT4_IOC_CHECKPOINT: libc::Ioctl = 0x4004_662B;
    let (fd, flags) = (file.as_fd().as_raw_fd(), 0_u32);
    // SAFETY: the kernel reads 32 bits of flags.
    check(unsafe { libc::ioctl(fd, EXT4_IOC_CHECKPOINT, &raw const flags) }).map(drop)
}
