//! Locks on ranges of a file that belong to an open file description, and not to a process.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use crate::check;

#[derive(Clone, Copy, Debug)]
pub struct RangeLock {
    /// With none, the range is unlocked.
    pub is_exclusive: Option<bool>,
    pub start: i64,
    /// 0 reaches to any end that the file may have.
    pub length: i64,
}

/// It never waits.
pub fn set(file: impl AsFd, lock: RangeLock) -> io::Result<()> {
    call(file, libc::F_OFD_SETLK, lock).map(drop)
}

/// Returns a lock that would keep this one from being set.
pub fn test(file: impl AsFd, lock: RangeLock) -> io::Result<Option<RangeLock>> {
    call(file, libc::F_OFD_GETLK, lock).map(|it| it.is_exclusive.map(|_| it))
}

fn call(file: impl AsFd, command: libc::c_int, lock: RangeLock) -> io::Result<RangeLock> {
    let [shared, exclusive, unlocked] = [libc::F_RDLCK, libc::F_WRLCK, libc::F_UNLCK]
        .map(|kind| libc::c_short::try_from(kind).expect("it is small"));
    let l_type = lock.is_exclusive.map_or(unlocked, |it| if it { exclusive } else { shared });
    let mut raw =
        libc::flock { l_type, l_whence: 0, l_start: lock.start, l_len: lock.length, l_pid: 0 };
    // SAFETY: both commands read and write one `flock`.
    check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut raw) })?;
    let is_exclusive = (raw.l_type != unlocked).then_some(raw.l_type == exclusive);
    Ok(RangeLock { is_exclusive, start: raw.l_start, length: raw.l_len })
}
