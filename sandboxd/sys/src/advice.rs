//! Advice about another process's memory.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::check;

/// Starts reading the pages at up to 1,024 ranges of addresses from the files that are mapped there.
pub fn will_need(pid: u32, ranges: &[Range<u64>]) -> io::Result<()> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    // Each is a `struct iovec`.
    let vectors: Vec<_> = ranges.iter().map(|it| [it.start, it.end - it.start]).collect();
    let (call, process) = (libc::SYS_process_madvise, process.as_raw_fd());
    // SAFETY: the kernel only reads `vectors`, and this advice changes no memory.
    let result = unsafe {
        libc::syscall(call, process, vectors.as_ptr(), vectors.len(), libc::MADV_WILLNEED, 0)
    };
    check(result).map(drop)
}
