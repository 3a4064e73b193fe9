//! Safe wrappers for the Linux system calls and ioctls that our libraries don't wrap.
//!
//! A call belongs here only if it is sound with any arguments. Calls such as `fork`, `clone3` and
//! `close_range` depend on the state of the whole process, so they stay with their callers.

#![expect(unsafe_code, reason = "this crate exists to wrap raw system calls")]

pub mod advice;
pub mod cgroup;
pub mod fs;
pub mod lease;
pub mod lock;
pub mod loop_device;
pub mod packet;
pub mod pagemap;
pub mod partition;
pub mod ptrace;
pub mod seccomp;
pub mod socket;
pub mod tap;
pub mod thread;

use std::io;

/// The kernel's version of Landlock, or `None` if Landlock is off.
pub fn landlock_version() -> Option<i64> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, ASK_VERSION) };
    (version > 0).then_some(version)
}

/// Turns a system call's negative result into the error in `errno`.
fn check(result: impl Into<i64>) -> io::Result<u32> {
    u32::try_from(result.into()).map_err(|_| io::Error::last_os_error())
}
