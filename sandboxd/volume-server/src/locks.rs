//! One client's locks. They are the host's own locks on the files, so they also hold against the
//! other nodes of a shared file system, and against programs on the host.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::fs::{FlockOperation, XattrFlags, fgetxattr, flock, fsetxattr};
use rustix::io::{Errno, Result};
use sandboxd_sys::lock::{self, RangeLock};
use volume_protocol::{FileId, Lock, LockKind, LockOwner, LockStamp};

use crate::tree::Found;
use crate::volume::{Handle, Volume};

const STAMP_ATTRIBUTE: &str = "user.sandboxd.lock";
const MAX_OWNERS: usize = 4096;
/// The kernel keeps a record of each range, and searches them all for each request.
const MAX_RANGES: usize = 16_384;

#[derive(Debug)]
pub struct Locks<'a> {
    volume: &'a Volume,
    /// The kernel ties a lock to an open file, so each owner has its own.
    files: HashMap<(FileId, LockOwner), Held<'a>>,
    can_write: bool,
}

#[derive(Debug)]
struct Held<'a> {
    file: Handle<'a>,
    ranges: Vec<Lock>,
}

impl<'a> Locks<'a> {
    pub fn new(volume: &'a Volume, can_write: bool) -> Self {
        Self { volume, files: HashMap::new(), can_write }
    }

    pub fn set(
        &mut self,
        found: &Found,
        owner: LockOwner,
        lock: Lock,
        reclaims: Option<LockStamp>,
    ) -> Result<LockStamp> {
        let (key, tree) = ((found.attr.id, owner), &self.volume.tree);
        // A host's file has no stamp, so nothing says who has had its lock.
        if reclaims.is_some() && !tree.is_volume() {
            return Err(Errno::STALE);
        }
        // Unlocking must go on working, although it can split a range.
        let most_ranges = MAX_RANGES * if lock.kind == LockKind::Unlocked { 2 } else { 1 };
        if self.files.values().map(|held| held.ranges.len()).sum::<usize>() >= most_ranges {
            return Err(Errno::NOLCK);
        }
        let mut held = match self.files.remove(&key) {
            Some(held) => held,
            None if self.files.len() >= MAX_OWNERS => return Err(Errno::NOLCK),
            None => {
                let file = tree.open(found, self.can_write).or_else(|_| tree.open(found, false))?;
                Held { file: self.volume.handle(file, key.0)?, ranges: Vec::new() }
            }
        };
        let result = held.set(owner, lock).and_then(|()| {
            let stamp = read_stamp(&held.file.fd);
            match reclaims {
                Some(known) if known != stamp => Err(Errno::STALE),
                _ if lock.kind != LockKind::Exclusive || !tree.is_volume() || !self.can_write => {
                    Ok(stamp)
                }
                _ => write_stamp(&held.file.fd, stamp.wrapping_add(1)),
            }
        });
        let is_lost = reclaims.is_some() && result.is_err();
        if !held.ranges.is_empty() && !is_lost {
            self.files.insert(key, held);
        }
        result
    }

    /// Returns one lock of another owner that is in the way.
    pub fn test(&self, found: &Found, owner: LockOwner, lock: Lock) -> Result<Option<Lock>> {
        let conflict = match self.files.get(&(found.attr.id, owner)) {
            Some(held) => lock::test(&held.file.fd, range(lock)?),
            None => lock::test(self.volume.tree.open(found, false)?, range(lock)?),
        };
        Ok(conflict.map_err(errno)?.map(|RangeLock { is_exclusive, start, length }| Lock {
            kind: if is_exclusive == Some(true) { LockKind::Exclusive } else { LockKind::Shared },
            start: start.cast_unsigned(),
            end: if length == 0 { Lock::END } else { (start + (length - 1)).cast_unsigned() },
        }))
    }

    pub fn release(&mut self, file: FileId, owner: LockOwner) {
        self.files.remove(&(file, owner));
    }
}

impl Held<'_> {
    fn set(&mut self, owner: LockOwner, lock: Lock) -> Result<()> {
        match owner {
            LockOwner::Posix(_) => lock::set(&self.file.fd, range(lock)?).map_err(errno)?,
            LockOwner::Flock(_) => {
                let operation = match lock.kind {
                    LockKind::Shared => FlockOperation::NonBlockingLockShared,
                    LockKind::Exclusive => FlockOperation::NonBlockingLockExclusive,
                    LockKind::Unlocked => FlockOperation::Unlock,
                };
                // A conversion that fails has dropped the old lock.
                self.ranges.clear();
                flock(&self.file.fd, operation)?;
            }
        }
        lock.apply_to(&mut self.ranges);
        Ok(())
    }
}

fn range(Lock { kind, start, end }: Lock) -> Result<RangeLock> {
    if start > end || end > Lock::END {
        return Err(Errno::INVAL);
    }
    let length = if end == Lock::END { 0 } else { (end - start + 1).cast_signed() };
    let is_exclusive = (kind != LockKind::Unlocked).then_some(kind == LockKind::Exclusive);
    Ok(RangeLock { is_exclusive, start: start.cast_signed(), length })
}

fn errno(error: std::io::Error) -> Errno {
    match Errno::from_io_error(&error) {
        Some(Errno::ACCESS) => Errno::AGAIN,
        other => other.unwrap_or(Errno::IO),
    }
}

fn read_stamp(file: &OwnedFd) -> LockStamp {
    let mut bytes = [0; 8];
    fgetxattr(file, STAMP_ATTRIBUTE, &mut bytes[..]).map_or(0, |_| u64::from_le_bytes(bytes))
}

fn write_stamp(file: &OwnedFd, stamp: LockStamp) -> Result<LockStamp> {
    fsetxattr(file, STAMP_ATTRIBUTE, &stamp.to_le_bytes(), XattrFlags::empty()).map(|()| stamp)
}
