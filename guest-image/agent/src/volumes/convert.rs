//! Between the server's types and fuser's.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, FileType, INodeNo, ReplyEmpty, TimeOrNow};
use rustix::fs::FileType as Kind;
use rustix::io::{Errno, Result};
use volume_protocol::{Attr, Lock, LockKind, NewTime, Ownership, Time};

/// Programs take this for the size of their buffers, and each write is a round trip.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

pub fn errno(error: Errno) -> fuser::Errno {
    fuser::Errno::from_i32(error.raw_os_error())
}

pub fn reply_empty(reply: ReplyEmpty, result: Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

pub fn attr(attr: &Attr) -> FileAttr {
    let Ownership { uid, gid, mode, device } = attr.ownership;
    FileAttr {
        ino: INodeNo(attr.id.inode),
        size: attr.size,
        blocks: attr.size.div_ceil(4096) * 8,
        atime: system_time(attr.accessed),
        mtime: system_time(attr.modified),
        ctime: system_time(attr.changed),
        crtime: UNIX_EPOCH,
        kind: match Kind::from_raw_mode(mode) {
            Kind::Directory => FileType::Directory,
            Kind::Symlink => FileType::Symlink,
            Kind::Fifo => FileType::NamedPipe,
            Kind::Socket => FileType::Socket,
            Kind::CharacterDevice => FileType::CharDevice,
            Kind::BlockDevice => FileType::BlockDevice,
            Kind::RegularFile | Kind::Unknown => FileType::RegularFile,
        },
        perm: (mode & Ownership::PERMISSIONS).try_into().unwrap_or(0),
        nlink: attr.links,
        uid,
        gid,
        rdev: device,
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}

fn system_time(Time { seconds, nanos }: Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time =
        if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|it| it.checked_add(Duration::from_nanos(nanos.into()))).unwrap_or(UNIX_EPOCH)
}

pub fn new_time(time: TimeOrNow) -> NewTime {
    const NANOS: i128 = 1_000_000_000;
    let TimeOrNow::SpecificTime(time) = time else { return NewTime::Now };
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos().cast_signed(),
        Err(before) => -before.duration().as_nanos().cast_signed(),
    };
    NewTime::At(Time {
        seconds: nanos.div_euclid(NANOS).try_into().unwrap_or(0),
        nanos: nanos.rem_euclid(NANOS).try_into().unwrap_or(0),
    })
}

pub fn lock(kind: i32, start: u64, end: u64) -> Lock {
    let kind = match kind {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    };
    Lock { kind, start, end: end.min(Lock::END) }
}
