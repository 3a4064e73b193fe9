//! Records which system calls a jail refuses, for `sandboxd doctor`. The kernel notifies this
//! process of each such call, and it answers with the same ENOSYS that the normal filter returns.
#![expect(unsafe_code, reason = "seccomp's notifications have no safe wrapper")]

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use seccompiler::BpfProgram;
use syscalls::Sysno;

use crate::seccomp;

#[derive(Clone, Debug, Default)]
pub struct Refusals(Arc<Mutex<BTreeSet<i32>>>);

impl Refusals {
    /// The names of the refused calls, except those that every VMM probes for and works without.
    pub fn names(&self) -> Vec<String> {
        let numbers = self.0.lock();
        let unexpected = numbers.iter().filter(|&&call| !seccomp::PROBED.contains(&call.into()));
        let name = |&call: &i32| {
            let known = usize::try_from(call).ok().and_then(Sysno::new);
            known.map_or_else(|| format!("number {call}"), |known| known.name().into())
        };
        unexpected.map(name).collect()
    }

    /// Records and answers one jail's refused calls, on a thread that ends when the jail's last
    /// process does.
    pub(crate) fn record(&self, listener: OwnedFd) {
        let numbers = self.0.clone();
        std::thread::spawn(move || {
            loop {
                let mut ready = [PollFd::new(&listener, PollFlags::IN)];
                if poll(&mut ready, None).is_ok() && !ready[0].revents().contains(PollFlags::IN) {
                    return;
                }
                // SAFETY: the struct has only integers, for which zero is valid.
                let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
                let fd = listener.as_raw_fd();
                // SAFETY: the kernel fills one `seccomp_notif`. It fails if the caller has died.
                if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } < 0 {
                    continue;
                }
                numbers.lock().insert(call.data.nr);
                let answer = libc::seccomp_notif_resp {
                    id: call.id,
                    val: 0,
                    error: -libc::ENOSYS,
                    flags: 0,
                };
                // SAFETY: the kernel reads one `seccomp_notif_resp`.
                unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
            }
        });
    }
}

/// Applies the filter to this thread, and returns the descriptor for [`Refusals::record`].
pub(crate) fn apply_with_listener(mut filter: BpfProgram) -> io::Result<OwnedFd> {
    let refusal = (libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned());
    for step in filter.iter_mut().filter(|step| (step.code.into(), step.k) == refusal) {
        step.k = libc::SECCOMP_RET_USER_NOTIF;
    }
    let len = filter.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_mut_ptr().cast() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel reads `len` instructions, which `filter` has in its layout.
    match i32::try_from(unsafe {
        libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program)
    }) {
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(fd @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}
