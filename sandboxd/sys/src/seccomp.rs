//! Installs seccomp filters in ways that `seccompiler` can't, and answers their notifications.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use seccompiler::sock_filter;

use crate::check;

/// A system call that is waiting for a listener's answer.
#[derive(Debug)]
pub struct Notification {
    id: u64,
    pub syscall: i32,
}

/// Applies `filter` to this thread without setting `no_new_privs`, which takes `CAP_SYS_ADMIN`.
pub fn apply(filter: &[sock_filter]) -> io::Result<()> {
    let (program, mode) = (program(filter)?, libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel reads `len` instructions, which `filter` has in its layout.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

/// Applies `filter` to this thread, and returns the listener for `SECCOMP_RET_USER_NOTIF`.
pub fn apply_with_listener(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let program = program(filter)?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel reads `len` instructions, which `filter` has in its layout.
    let fd = check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd.cast_signed()) })
}

/// Waits for the next notification. Fails if the calling process has died meanwhile.
pub fn receive(listener: impl AsFd) -> io::Result<Notification> {
    // SAFETY: the struct has only integers, for which zero is valid.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    let fd = listener.as_fd().as_raw_fd();
    // SAFETY: the kernel fills one `seccomp_notif`.
    check(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) })?;
    Ok(Notification { id: call.id, syscall: call.data.nr })
}

/// Makes the waiting system call fail with `errno`.
pub fn refuse(listener: impl AsFd, call: Notification, errno: i32) -> io::Result<()> {
    let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno, flags: 0 };
    let fd = listener.as_fd().as_raw_fd();
    // SAFETY: the kernel reads one `seccomp_notif_resp`.
    check(unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) }).map(drop)
}

fn program(filter: &[sock_filter]) -> io::Result<libc::sock_fprog> {
    let len = filter.len().try_into().map_err(io::Error::other)?;
    Ok(libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() })
}
