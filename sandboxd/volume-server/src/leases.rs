//! Tells a guest when it must stop trusting its caches, because another client has changed a file.
//!
//! A lease covers the whole volume. A guest that hasn't heard of others' changes for a while gets
//! one, and the first such change recalls it. So a busy volume sends each guest one notice, and
//! doesn't keep sleeping guests awake.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::{SendFlags, send};

const QUIET_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Leases(Mutex<Vec<Weak<Lease>>>);

#[derive(Debug)]
pub struct Lease {
    recalls: OwnedFd,
    /// False where files can change without this process's knowledge.
    is_possible: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    is_held: bool,
    others_changes: u64,
    changed_at: Option<Instant>,
}

impl Leases {
    pub fn add(&self, recalls: OwnedFd, is_possible: bool) -> Arc<Lease> {
        let lease = Arc::new(Lease { recalls, is_possible, state: Mutex::default() });
        let mut all = self.0.lock();
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&lease));
        lease
    }

    /// Call it after a change, and before that is acknowledged.
    pub fn recall_all_but(&self, own: Option<&Arc<Lease>>) {
        let now = Instant::now();
        for lease in self.0.lock().iter().filter_map(Weak::upgrade) {
            if own.is_some_and(|own| Arc::ptr_eq(own, &lease)) {
                continue;
            }
            let mut state = lease.state.lock();
            (state.others_changes, state.changed_at) = (state.others_changes + 1, Some(now));
            if std::mem::take(&mut state.is_held) {
                // If this fails, the guest is gone, or has earlier recalls yet to read.
                let _ = send(&lease.recalls, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
    }
}

impl Lease {
    /// Call it before a request is carried out, so that any later change recalls it.
    pub fn renew(&self) -> Option<u64> {
        let mut state = self.state.lock();
        let is_quiet = state.changed_at.is_none_or(|at| at.elapsed() >= QUIET_TIME);
        state.is_held |= self.is_possible && is_quiet;
        state.is_held.then_some(state.others_changes)
    }
}
