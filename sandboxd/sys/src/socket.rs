//! Measures the kernel's buffers for a socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

/// The kernel memory that a socket's queued data takes, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Queued {
    pub unread: usize,
    /// What is not yet sent, or not yet acknowledged.
    pub unsent: usize,
}

pub fn queued(socket: BorrowedFd) -> io::Result<Queued> {
    const RMEM_ALLOC: usize = 0;
    const WMEM_QUEUED: usize = 5;
    let mut values = [0_u32; WMEM_QUEUED + 1];
    let mut length = libc::socklen_t::try_from(size_of_val(&values)).expect("it is small");
    let (fd, buffer) = (socket.as_raw_fd(), values.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `values`.
    check(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, buffer, &raw mut length)
    })?;
    Ok(Queued { unread: values[RMEM_ALLOC] as usize, unsent: values[WMEM_QUEUED] as usize })
}
