//! The loop driver's ioctls.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};

use crate::check;

/// Asks `/dev/loop-control` for the number of a free device. The device is not reserved.
pub fn find_free(control: impl AsFd) -> io::Result<u32> {
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(control.as_fd().as_raw_fd(), LOOP_CTL_GET_FREE.into()) })
}

/// Backs `device` with `file`, using direct I/O and 4 KiB blocks, until the device's last user
/// closes it. Fails with `ResourceBusy` if the device is taken.
pub fn configure(device: impl AsFd, file: impl AsFd) -> io::Result<()> {
    // SAFETY: the struct has only integers, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = file.as_fd().as_raw_fd().cast_unsigned();
    config.block_size = 4096;
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
    let fd = device.as_fd().as_raw_fd();
    // SAFETY: the kernel reads one `loop_config`.
    check(unsafe { libc::ioctl(fd, LOOP_CONFIGURE.into(), &raw const config) }).map(drop)
}
