//! The locks that a mount's processes hold on the server.
//!
//! They end with the connection, and so with a pause. On a new one they are reclaimed, unless
//! another client may have had them meanwhile. A program can't be told that it has lost a lock, so
//! its files fail instead: it must not go on writing as if it still had it.

use rustix::io::{Errno, Result};
use volume_protocol::{Answer, Lock, LockKind, LockOwner, Request};

use super::client::{Client, HeldLocks, TRY_AGAIN};

/// In its WAL mode, SQLite shares memory through a file whose name ends like this. Sandboxes can't
/// share memory, so two of them would corrupt the database. While a sandbox has any lock on such a
/// file, [`SOLE_USER`] keeps all others from getting one.
const SHARED_MEMORY_SUFFIX: &[u8] = b"-shm";
const SOLE_USER: LockOwner = LockOwner::Flock(u64::MAX);

impl Client {
    /// It fails with `EAGAIN` if another owner is in the way.
    pub fn set_lock(&mut self, handle: u64, owner: LockOwner, lock: Lock) -> Result<()> {
        let inode = self.handles.get(&handle).ok_or(Errno::BADF)?.id.inode;
        if lock.kind == LockKind::Unlocked && !self.locks.contains_key(&(inode, owner)) {
            return Ok(());
        }
        self.usable(handle)?;
        let is_memory = |link: &(u64, Vec<u8>)| link.1.ends_with(SHARED_MEMORY_SUFFIX);
        if matches!(owner, LockOwner::Posix(_))
            && self.node(inode)?.links.iter().any(is_memory)
            && !self.locks.contains_key(&(inode, SOLE_USER))
        {
            self.request_lock(inode, handle, SOLE_USER, Lock::whole(LockKind::Exclusive), false)?;
        }
        let result = self.request_lock(inode, handle, owner, lock, false);
        if let (Err(Errno::AGAIN), LockOwner::Flock(_)) = (result, owner) {
            // A conversion that fails has dropped the old lock.
            self.locks.remove(&(inode, owner));
        }
        self.release_sole_use(inode).and(result)
    }

    pub fn test_lock(&mut self, handle: u64, owner: LockOwner, lock: Lock) -> Result<Option<Lock>> {
        self.usable(handle)?;
        match self.call(Request::TestLock { handle, owner, lock })? {
            Answer::Conflict(conflict) => Ok(conflict),
            _ => Err(Errno::IO),
        }
    }

    /// Releases a file's locks that `is_ended` selects.
    pub fn release_locks(
        &mut self,
        inode: u64,
        is_ended: impl Fn(LockOwner, &HeldLocks) -> bool,
    ) -> Result<()> {
        let on_file = self.locks.iter().filter(|(key, _)| key.0 == inode && key.1 != SOLE_USER);
        let ended = on_file.filter(|(key, held)| is_ended(key.1, held));
        let owners: Vec<_> = ended.map(|(key, _)| key.1).collect();
        owners.into_iter().try_for_each(|owner| self.unlock(inode, owner))?;
        self.release_sole_use(inode)
    }

    fn release_sole_use(&mut self, inode: u64) -> Result<()> {
        let is_alone = self.locks.contains_key(&(inode, SOLE_USER))
            && self.locks.keys().filter(|key| key.0 == inode).count() == 1;
        if is_alone { self.unlock(inode, SOLE_USER) } else { Ok(()) }
    }

    fn unlock(&mut self, inode: u64, owner: LockOwner) -> Result<()> {
        self.locks.remove(&(inode, owner));
        let file = self.node(inode)?.attr.id;
        self.call(Request::Unlock { file, owner }).map(drop)
    }

    fn request_lock(
        &mut self,
        inode: u64,
        handle: u64,
        owner: LockOwner,
        lock: Lock,
        is_reclaim: bool,
    ) -> Result<()> {
        let reclaims = Some(self.node(inode)?.lock_stamp).filter(|_| is_reclaim);
        let Answer::Locked(stamp) = self.call(Request::Lock { handle, owner, lock, reclaims })?
        else {
            return Err(Errno::IO);
        };
        self.node(inode)?.lock_stamp = stamp;
        let new = || HeldLocks { handle, ranges: Vec::new() };
        let held = self.locks.entry((inode, owner)).or_insert_with(new);
        lock.apply_to(&mut held.ranges);
        if held.ranges.is_empty() {
            self.locks.remove(&(inode, owner));
        }
        Ok(())
    }

    fn all_locks(&self) -> Vec<(u64, LockOwner, Lock)> {
        let each = self.locks.iter();
        each.flat_map(|(key, held)| held.ranges.iter().map(|&lock| (key.0, key.1, lock))).collect()
    }

    fn request_again(&mut self, held: (u64, LockOwner, Lock), is_reclaim: bool) -> Result<()> {
        let (inode, owner, lock) = held;
        let handle = self.any_handle(inode).ok_or(Errno::STALE)?;
        self.request_lock(inode, handle, owner, lock, is_reclaim)
    }

    /// Changes the stamps of the files that are locked for writing. A snapshot that was taken until
    /// now then can't reclaim those locks, for this guest will have gone on beyond it.
    pub fn restamp_locks(&mut self) -> Result<()> {
        let mut exclusive = self.all_locks().into_iter();
        exclusive.try_for_each(|held| match held.2.kind {
            LockKind::Exclusive => self.request_again(held, false),
            _ => Ok(()),
        })
    }

    /// Returns the files whose locks are lost. A lock may guard other files than its own, such as a
    /// database's journal, so with an exclusive one all files that are open for writing fail.
    pub fn reclaim_locks(&mut self) -> Result<Vec<u64>> {
        let (all, mut lost) = (self.all_locks(), Vec::new());
        for &held in &all {
            match if lost.contains(&held.0) { Ok(()) } else { self.request_again(held, true) } {
                Err(TRY_AGAIN) => return Err(TRY_AGAIN),
                Err(_) => lost.push(held.0),
                Ok(()) => {}
            }
        }
        let is_exclusive =
            all.iter().any(|held| lost.contains(&held.0) && held.2.kind == LockKind::Exclusive);
        for (&handle, open) in &mut self.handles {
            self.lost_locks
                .extend(Some(handle).filter(|_| is_exclusive && lost.contains(&open.id.inode)));
            if lost.contains(&open.id.inode) || (is_exclusive && open.writes) {
                open.failure = Some(Errno::IO);
            }
        }
        // What is left of their locks would only keep others waiting.
        for inode in all.iter().map(|held| held.0) {
            if self.any_handle(inode).is_none() {
                self.release_locks(inode, |_, _| true)?;
            }
        }
        Ok(lost)
    }
}
