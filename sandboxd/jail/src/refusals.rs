//! Records which system calls a jail refuses, for `sandboxd doctor`. The kernel notifies this
//! process of each such call, and it answers with the same ENOSYS that the normal filter returns.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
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
                // Both calls fail if the jailed process has died meanwhile.
                if let Ok(call) = sandboxd_sys::seccomp::receive(&listener) {
                    numbers.lock().insert(call.syscall);
                    let _ = sandboxd_sys::seccomp::refuse(&listener, call, libc::ENOSYS);
                }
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
    sandboxd_sys::seccomp::apply_with_listener(&filter)
}
