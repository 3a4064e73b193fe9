//! What a volume's server and its clients say to each other. The clients are guests' agents, which
//! show a volume through FUSE, and the daemon, which serves the content API.
//!
//! FUSE's own messages name files by numbers that only one server process knows. A guest outlives
//! its connection, in a snapshot or on another node, so these name a file by its path, and the
//! client chooses the numbers of its handles. It can then rebuild all its state on a new server.
//!
//! A client sends one [`Request`] and reads its [`Reply`] before it sends the next. The server
//! checks no permissions: a guest's kernel does that. Agents live on in snapshots, so variants may
//! only be appended, and no struct may change.

mod frame;

use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;

pub use self::frame::{MAX_FRAME_BYTES, decode, encode, read_frame};

/// The most that one request reads or writes.
pub const MAX_DATA_BYTES: u32 = 1 << 20;
/// The inode number of a volume's top folder.
pub const ROOT_INODE: u64 = 1;
/// The uid and the gid of `user`, who owns the files that have no other owner.
pub const DEFAULT_OWNER: u32 = 1000;

/// A number from Linux's `errno.h`.
pub type Errno = i32;

/// Tells a file from an earlier one that had the same path, or the same inode number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub inode: u64,
    /// In nanoseconds, or 0 if the file system doesn't record it.
    pub birth: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    pub id: FileId,
    pub ownership: Ownership,
    pub links: u32,
    pub size: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

/// A file's owner, type and permissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    /// As in `st_mode`.
    pub mode: u32,
    pub device: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum File {
    /// Below the volume's top folder, with no symlink on the way. If `id` is given and that file is
    /// no longer there, the request fails with `ESTALE`.
    Path {
        path: ByteBuf,
        id: Option<FileId>,
    },
    Handle(u64),
}

/// A name in a folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub folder: File,
    pub name: ByteBuf,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub permissions: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NewTime {
    Now,
    At(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Unlocked,
}

/// Each owner's locks on a file merge with each other, and conflict with those of others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LockOwner {
    /// Locks ranges of bytes, as `fcntl` does.
    Posix(u64),
    /// Locks the whole file, as `flock` does.
    Flock(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    pub start: u64,
    /// The last byte, or [`Lock::END`].
    pub end: u64,
}

impl Lock {
    pub const END: u64 = i64::MAX.cast_unsigned();

    pub fn whole(kind: LockKind) -> Self {
        Self { kind, start: 0, end: Self::END }
    }

    /// Updates the list of the ranges that one owner has locked.
    pub fn apply_to(self, held: &mut Vec<Self>) {
        for old in std::mem::take(held) {
            if old.start < self.start {
                held.push(Self { end: old.end.min(self.start - 1), ..old });
            }
            if old.end > self.end {
                held.push(Self { start: old.start.max(self.end + 1), ..old });
            }
        }
        held.extend(Some(self).filter(|lock| lock.kind != LockKind::Unlocked));
    }
}

/// Each is answered with the [`Answer`] that its comment names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// `Attr`
    Stat(File),
    /// `Attr`
    Lookup(Entry),
    /// `Listing`, from the start or from an offset that an earlier one has given.
    List { folder: File, offset: u64 },
    /// `Data`
    ReadLink(File),
    /// `Data`, with the path that this file has now. It searches the volume.
    Find(FileId),
    /// `Space`
    Space,
    /// `Attr`
    Change(File, Changes),
    /// `Attr`. It fails if the name exists. Only a symlink has a `target`, and only a regular file
    /// is opened as `handle`.
    Make { entry: Entry, ownership: Ownership, target: ByteBuf, handle: Option<u64> },
    /// `Attr`
    Link { file: File, entry: Entry },
    /// `Done`
    Remove { entry: Entry, is_folder: bool },
    /// `Done`. It removes a file, or a folder with all that is in it.
    RemoveTree(Entry),
    /// `Done`
    Rename { from: Entry, to: Entry, mode: RenameMode },
    /// `Attr`
    Open { file: File, handle: u64, writes: bool },
    /// `Attr`. It opens a new file that has no name until it is published.
    Stage { ownership: Ownership, handle: u64 },
    /// `Attr`
    Publish { handle: u64, entry: Entry, replaces: bool },
    /// This alone gets no reply.
    Close(u64),
    /// `Data`, which is short only at the end of the file.
    Read { handle: u64, offset: u64, size: u32 },
    /// `Attr`. With no offset, it appends.
    Write { handle: u64, offset: Option<u64>, data: ByteBuf },
    /// `Done`, once the file or the folder is on the disk.
    Sync(File),
    /// `Locked`, or `EAGAIN` if another owner is in the way. It never waits.
    Lock { handle: u64, owner: LockOwner, lock: Lock, reclaims: Option<LockStamp> },
    /// `Conflict`
    TestLock { handle: u64, owner: LockOwner, lock: Lock },
    /// `Done`. It releases all of the owner's locks on the file.
    Unlock { file: FileId, owner: LockOwner },
}

/// Changes whenever a client gets an exclusive lock on the file. A client that reconnects gets its
/// locks back only if the stamp is still the one that it knows.
pub type LockStamp = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub answer: Result<Answer, Errno>,
    /// The folders that the request has changed.
    pub folders: Vec<Attr>,
    /// With a lease, the client may cache what it has learned until the server *recalls* that by a
    /// byte on the client's second connection. The number stays the same for as long as no other
    /// client changes anything.
    pub lease: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Attr(Attr),
    Data(ByteBuf),
    Listing { entries: Vec<Listed>, is_last: bool },
    Space { total_bytes: u64, free_bytes: u64 },
    Locked(LockStamp),
    Conflict(Option<Lock>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: ByteBuf,
    pub attr: Attr,
    /// Where the listing goes on after this entry.
    pub offset: u64,
}

impl Ownership {
    pub const TYPE: u32 = 0o170_000;
    pub const FOLDER: u32 = 0o040_000;
    pub const REGULAR: u32 = 0o100_000;
    pub const SYMLINK: u32 = 0o120_000;
    pub const PERMISSIONS: u32 = 0o7777;

    /// Owned by [`DEFAULT_OWNER`].
    pub fn of_mode(mode: u32) -> Self {
        Self { uid: DEFAULT_OWNER, gid: DEFAULT_OWNER, mode, device: 0 }
    }
}

impl Attr {
    /// Takes one of the types that [`Ownership`] names.
    pub fn is(&self, file_type: u32) -> bool {
        self.ownership.mode & Ownership::TYPE == file_type
    }
}

impl Request {
    /// Whether it changes the volume.
    pub fn writes(&self) -> bool {
        matches!(self, Self::Change(..) | Self::Write { .. }) || !self.can_repeat()
    }

    /// The names that it makes or removes.
    pub fn entries(&self) -> Vec<&Entry> {
        match self {
            Self::Make { entry, .. }
            | Self::Link { entry, .. }
            | Self::Remove { entry, .. }
            | Self::RemoveTree(entry)
            | Self::Publish { entry, .. } => vec![entry],
            Self::Rename { from, to, .. } => vec![from, to],
            _ => Vec::new(),
        }
    }

    /// Whether doing it twice is the same as doing it once.
    pub fn can_repeat(&self) -> bool {
        self.entries().is_empty()
            && !matches!(self, Self::Stage { .. } | Self::Write { offset: None, .. })
    }
}
