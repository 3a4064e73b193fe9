//! File leases, which make another process's `open` of a file wait.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::check;

const F_SETSIG: libc::c_int = 10;

/// Whether any process has the file open or mapped, other than through `file`. It is false on a file
/// system that can't tell.
pub fn is_open_elsewhere(file: &File) -> bool {
    Lease::take(file)
        .and_then(Lease::release)
        .is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
}

/// While this is held, whoever opens the file waits, for at most `fs.lease-break-time`.
#[derive(Debug)]
pub struct Lease<'a> {
    file: &'a File,
    /// The kernel ends it no sooner than this.
    lasts_until: Option<Instant>,
}

impl<'a> Lease<'a> {
    /// It fails if anybody else has the file open or mapped.
    pub fn take(file: &'a File) -> io::Result<Self> {
        let seconds = fs::read_to_string("/proc/sys/fs/lease-break-time")?;
        let seconds: u64 = seconds.trim().parse().map_err(io::Error::other)?;
        let lasts_until = (seconds > 0).then(|| Instant::now() + Duration::from_secs(seconds));
        let lease = Self { file, lasts_until };
        // An `open` is announced by a signal. The usual one would end this process.
        lease.control(F_SETSIG, libc::SIGURG)?;
        lease.control(libc::F_SETLEASE, libc::F_WRLCK).map(|_| lease)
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
