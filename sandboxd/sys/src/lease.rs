//! File leases, which make another process's `open` of a file wait.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::check;

/// While this is held, whoever opens the file waits, for at most `fs.lease-break-time`.
#[derive(Debug)]
pub struct Lease<'a> {
    file: &'a File,
    /// The kernel ends it no sooner than this.
    lasts_until: Option<Instant>,
}

impl<'a> Lease<'a> {
    /// Nobody else may have the file open, or open it before this returns.
    pub fn take(file: &'a File) -> io::Result<Self> {
        let seconds = fs::read_to_string("/proc/sys/fs/lease-break-time")?;
        let seconds: u64 = seconds.trim().parse().map_err(io::Error::other)?;
        let lasts_until = (seconds > 0).then(|| Instant::now() + Duration::from_secs(seconds));
        let lease = Self { file, lasts_until };
        lease.control(libc::F_SETLEASE, libc::F_WRLCK)?;
        // With no owner, nobody gets the SIGIO that announces an `open`.
        lease.control(libc::F_SETOWN, 0).map(|_| lease)
    }

    /// Whether a process has begun to open the file.
    pub fn is_wanted(&self) -> io::Result<bool> {
        Ok(self.control(libc::F_GETLEASE, 0)?.cast_signed() != libc::F_WRLCK)
    }

    /// Lets that process go on. It fails if the kernel may have done so already.
    pub fn release(self) -> io::Result<()> {
        if self.lasts_until.is_some_and(|end| Instant::now() >= end) {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.control(libc::F_SETLEASE, libc::F_UNLCK).map(drop)
    }

    fn control(&self, command: libc::c_int, number: libc::c_int) -> io::Result<u32> {
        // SAFETY: each command that comes here takes a number, and touches none of our memory.
        check(unsafe { libc::fcntl(self.file.as_raw_fd(), command, number) })
    }
}
