//! Takes locks for processes. One that has to wait gets a thread, which asks again and again.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use fuser::{ReplyEmpty, RequestId};
use parking_lot::Mutex;
use rustix::io::{Errno, Result};
use volume_protocol::{Lock, LockKind, LockOwner};

use super::convert::reply_empty;
use super::mount::FuseMount;
use super::nodes::Lease;

const FIRST_DELAY: Duration = Duration::from_millis(2);
const LAST_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Wanted {
    pub inode: u64,
    pub handle: u64,
    pub owner: LockOwner,
    pub lock: Lock,
    pub waits: bool,
}

/// Dropping a request's sender interrupts its wait.
#[derive(Default)]
pub struct Waiters(Arc<Mutex<HashMap<RequestId, Sender<()>>>>);

impl Waiters {
    /// A process that gets a lock must see what was done under it, also to other files, such as a
    /// database's journal. So the kernel's caches are dropped first, unless they are known to be
    /// right.
    pub fn lock(&self, mount: &Arc<FuseMount>, id: RequestId, wanted: Wanted, reply: ReplyEmpty) {
        let mut outcome = attempt(mount, wanted);
        let is_stale = matches!(outcome, Ok(Caches::Stale(_)));
        let must_wait = wanted.waits && outcome == Err(Errno::AGAIN);
        if !is_stale && !must_wait {
            return reply_empty(reply, outcome.map(drop));
        }
        let (mount, all, (sender, interrupted)) = (mount.clone(), self.0.clone(), mpsc::channel());
        all.lock().insert(id, sender);
        let finish = move || {
            let mut delay = FIRST_DELAY;
            while outcome == Err(Errno::AGAIN) {
                outcome = match interrupted.recv_timeout(delay) {
                    Err(RecvTimeoutError::Timeout) => attempt(&mount, wanted),
                    _ => Err(Errno::INTR),
                };
                delay = LAST_DELAY.min(delay * 2);
            }
            if let Ok(Caches::Stale(lease)) = outcome {
                mount.expire_all(Duration::ZERO);
                mount.drop_content(wanted.inode);
                mount.locally(|client| client.names_lease = lease);
            }
            all.lock().remove(&id);
            reply_empty(reply, outcome.map(drop));
        };
        // A reply that is dropped answers with EIO.
        if std::thread::Builder::new().spawn(finish).is_err() {
            self.interrupt(id);
        }
    }

    pub fn interrupt(&self, id: RequestId) {
        self.0.lock().remove(&id);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Caches {
    Right,
    /// They will be right under this lease once they have been dropped.
    Stale(Lease),
}

fn attempt(mount: &FuseMount, Wanted { inode, handle, owner, lock, .. }: Wanted) -> Result<Caches> {
    mount.run(|client| {
        client.set_lock(handle, owner, lock)?;
        let are_right = lock.kind == LockKind::Unlocked
            || (client.renew_content(inode) && client.names_lease == client.lease);
        Ok(if are_right { Caches::Right } else { Caches::Stale(client.lease) })
    })
}
