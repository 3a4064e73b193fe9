//! Answers the kernel's FUSE requests, on one thread. The kernel checks permissions itself.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Config, FileHandle, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite,
    Request as Call, RequestId, Session, SessionACL, TimeOrNow, WriteFlags,
};
use guest_protocol::Mount;
use rustix::io::{Errno, Result};
use rustix::mount::MountFlags;
use volume_protocol::{
    Answer, Changes, LockKind, LockOwner, MAX_DATA_BYTES, Ownership, RenameMode, Request,
};

use super::convert::{self, errno};
use super::mount::FuseMount;
use super::nodes::Link;
use super::operations::Described;
use super::waiters::{Waiters, Wanted};
use crate::boot;
use crate::journal::Journal;

const BLOCK_BYTES: u32 = 4096;

struct Volume {
    mount: Arc<FuseMount>,
    waiters: Waiters,
}

pub fn mount(asked: &Mount, journal: Arc<Journal>) -> anyhow::Result<Arc<FuseMount>> {
    let device = fs::File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,default_permissions,allow_other",
        device.as_raw_fd()
    );
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, asked.is_read_only);
    fs::create_dir_all(&asked.path)?;
    let real_path = fs::canonicalize(&asked.path)?;
    boot::mount(&asked.id, &asked.path, "fuse.sandboxd", flags, &options)?;
    let mount = Arc::new(FuseMount::new(real_path, journal));
    let volume = Volume { mount: mount.clone(), waiters: Waiters::default() };
    let session = Session::from_fd(volume, device.into(), SessionACL::All, Config::default())?;
    mount.notifier.get_or_init(|| session.notifier());
    std::thread::Builder::new().spawn(move || session.run())?;
    Ok(mount)
}

fn link(folder: INodeNo, name: &OsStr) -> Link {
    (folder.0, name.as_bytes().into())
}

fn owned(Owner { uid, gid }: Owner, mode: u32) -> Ownership {
    Ownership { uid, gid, mode, device: 0 }
}

fn entry(reply: ReplyEntry, result: Result<Described>) {
    match result {
        Ok(it) => reply.entry(&it.time, &convert::attr(&it.attr), Generation(it.generation)),
        Err(error) => reply.error(errno(error)),
    }
}

fn attributes(reply: ReplyAttr, result: Result<Described>) {
    match result {
        Ok(it) => reply.attr(&it.time, &convert::attr(&it.attr)),
        Err(error) => reply.error(errno(error)),
    }
}

fn data(reply: ReplyData, result: Result<Vec<u8>>) {
    match result {
        Ok(data) => reply.data(&data),
        Err(error) => reply.error(errno(error)),
    }
}

fn done<T>(reply: ReplyEmpty, result: Result<T>) {
    convert::reply_empty(reply, result.map(drop));
}

/// The page cache would split an append at the end of a page, and another sandbox's could get in
/// between.
fn open_flags(flags: i32, keeps_cache: bool) -> FopenFlags {
    let mut result = FopenFlags::empty();
    result.set(FopenFlags::FOPEN_DIRECT_IO, flags & libc::O_APPEND != 0);
    result.set(FopenFlags::FOPEN_KEEP_CACHE, keeps_cache);
    result
}

#[rustfmt::skip]
impl Filesystem for Volume {
    fn init(&mut self, _: &Call, config: &mut KernelConfig) -> std::io::Result<()> {
        let wanted = InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_POSIX_LOCKS;
        let lacks = |what: &dyn std::fmt::Debug| std::io::Error::other(format!("no {what:?}"));
        config.add_capabilities(wanted).map_err(|missing| lacks(&missing))?;
        config.set_max_write(MAX_DATA_BYTES).map(drop).map_err(|_| lacks(&"large writes"))
    }

    fn destroy(&self) {
        self.mount.is_mounted.store(false, SeqCst);
    }

    fn interrupt(&self, _: &Call, request: RequestId) -> std::result::Result<(), fuser::Errno> {
        self.waiters.interrupt(request);
        Ok(())
    }

    fn lookup(&self, _: &Call, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(reply, self.mount.run(|client| client.look_up(&link(folder, name))));
    }

    fn forget(&self, _: &Call, inode: INodeNo, lookups: u64) {
        self.mount.locally(|client| client.nodes.forget(inode.0, lookups));
    }

    fn getattr(&self, _: &Call, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        attributes(reply, self.mount.run(|client| client.describe(inode.0)));
    }

    fn setattr(
        &self, _: &Call, inode: INodeNo, permissions: Option<u32>, uid: Option<u32>,
        gid: Option<u32>, size: Option<u64>, accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>, _: Option<SystemTime>, handle: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>,
        _: Option<BsdFileFlags>, _: bool, reply: ReplyAttr,
    ) {
        let [accessed, modified] = [accessed, modified].map(|it| it.map(convert::new_time));
        let changes = Changes { uid, gid, permissions, size, accessed, modified };
        let handle = handle.map(|it| it.0);
        attributes(reply, self.mount.run(|client| client.change(inode.0, handle, changes)));
    }

    fn readlink(&self, _: &Call, inode: INodeNo, reply: ReplyData) {
        data(reply, self.mount.run(|client| client.data(Request::ReadLink(client.file(inode.0)?))));
    }

    fn mknod(
        &self, _: &Call, folder: INodeNo, name: &OsStr, mode: u32, _: u32, device: u32,
        owner: Owner, reply: ReplyEntry,
    ) {
        let (link, ownership) = (link(folder, name), Ownership { device, ..owned(owner, mode) });
        entry(reply, self.mount.run(|client| client.make(&link, ownership, b"", None)));
    }

    fn mkdir(
        &self, _: &Call, folder: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner,
        reply: ReplyEntry,
    ) {
        let (link, ownership) = (link(folder, name), owned(owner, Ownership::FOLDER | mode));
        entry(reply, self.mount.run(|client| client.make(&link, ownership, b"", None)));
    }

    fn symlink(
        &self, _: &Call, folder: INodeNo, name: &OsStr, target: &Path, owner: Owner,
        reply: ReplyEntry,
    ) {
        let (link, ownership) = (link(folder, name), owned(owner, Ownership::SYMLINK | 0o777));
        let target = target.as_os_str().as_bytes();
        entry(reply, self.mount.run(|client| client.make(&link, ownership, target, None)));
    }

    fn link(&self, _: &Call, inode: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(reply, self.mount.run(|client| client.link(inode.0, &link(folder, name))));
    }

    fn unlink(&self, _: &Call, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        done(reply, self.mount.run(|client| client.remove(&link(folder, name), false)));
    }

    fn rmdir(&self, _: &Call, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        done(reply, self.mount.run(|client| client.remove(&link(folder, name), true)));
    }

    fn rename(
        &self, _: &Call, folder: INodeNo, name: &OsStr, new_folder: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let mode = match flags.bits() {
            0 => RenameMode::Replace,
            libc::RENAME_NOREPLACE => RenameMode::NoReplace,
            libc::RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return reply.error(errno(Errno::INVAL)),
        };
        let (from, to) = (link(folder, name), link(new_folder, new_name));
        done(reply, self.mount.run(|client| client.rename(&from, &to, mode)));
    }

    fn create(
        &self, _: &Call, folder: INodeNo, name: &OsStr, mode: u32, _: u32, flags: i32, _: bool,
        owner: Owner, reply: ReplyCreate,
    ) {
        let made = self.mount.run(|client| {
            let handle = client.new_handle();
            Ok((client.make(&link(folder, name), owned(owner, mode), b"", Some(handle))?, handle))
        });
        match made {
            Ok((it, handle)) => {
                let (attr, generation) = (convert::attr(&it.attr), Generation(it.generation));
                reply.created(&it.time, &attr, generation, FileHandle(handle), open_flags(flags, true));
            }
            // Another client has just made it. The kernel starts over, and opens that file.
            Err(Errno::EXIST) if flags & libc::O_EXCL == 0 => reply.error(errno(Errno::STALE)),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn open(&self, _: &Call, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let writes = flags.0 & libc::O_ACCMODE != libc::O_RDONLY;
        let opened = self.mount.run(|client| {
            Ok((client.open(inode.0, writes)?, client.renew_content(inode.0)))
        });
        match opened {
            Ok((handle, keeps_cache)) => {
                if !keeps_cache {
                    self.mount.expire_attributes(inode.0);
                }
                reply.opened(FileHandle(handle), open_flags(flags.0, keeps_cache));
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    fn read(
        &self, _: &Call, _: INodeNo, FileHandle(handle): FileHandle, offset: u64, size: u32,
        _: OpenFlags, _: Option<fuser::LockOwner>, reply: ReplyData,
    ) {
        data(reply, self.mount.run(|client| {
            client.usable(handle)?;
            client.data(Request::Read { handle, offset, size })
        }));
    }

    fn write(
        &self, _: &Call, inode: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
        kind: WriteFlags, flags: OpenFlags, _: Option<fuser::LockOwner>, reply: ReplyWrite,
    ) {
        let appends = flags.0 & libc::O_APPEND != 0 && !kind.contains(WriteFlags::FUSE_WRITE_CACHE);
        let written = self.mount.run(|client| {
            if kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID)
                && client.drop_privileges(inode.0, handle.0)?
            {
                self.mount.expire_attributes(inode.0);
            }
            client.write(handle.0, Some(offset).filter(|_| !appends), data)
        });
        // The kernel leaves this to us for a file that bypasses its cache.
        let written = written.and_then(|()| match appends && flags.0 & libc::O_DSYNC != 0 {
            true => self.mount.run(|client| client.sync(handle.0)),
            false => Ok(()),
        });
        match written {
            Ok(()) => reply.written(data.len().try_into().unwrap_or(MAX_DATA_BYTES)),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn fallocate(
        &self, _: &Call, inode: INodeNo, handle: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        done(reply, self.mount.run(|client| match mode {
            0 => client.extend(inode.0, handle.0, offset.saturating_add(length)),
            libc::FALLOC_FL_KEEP_SIZE => client.check_room(handle.0, offset.saturating_add(length)),
            _ => Err(Errno::OPNOTSUPP),
        }));
    }

    /// Each `close` comes here. All writes have reached the server already.
    fn flush(
        &self, _: &Call, inode: INodeNo, _: FileHandle, owner: fuser::LockOwner, reply: ReplyEmpty,
    ) {
        let owner = LockOwner::Posix(owner.0);
        if !self.mount.locally(|client| client.locks.contains_key(&(inode.0, owner))) {
            return reply.ok();
        }
        done(reply, self.mount.run(|client| client.release_locks(inode.0, |it, _| it == owner)));
    }

    fn release(
        &self, _: &Call, inode: INodeNo, FileHandle(handle): FileHandle, _: OpenFlags,
        _: Option<fuser::LockOwner>, _: bool, reply: ReplyEmpty,
    ) {
        // The kernel doesn't say when a lock of an open file description ends.
        if self.mount.locally(|client| client.locks.values().any(|held| held.handle == handle)) {
            let _ = self.mount.run(|it| it.release_locks(inode.0, |_, held| held.handle == handle));
        }
        self.mount.locally(|client| client.remove_handle(handle));
        reply.ok();
    }

    fn fsync(&self, _: &Call, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, self.mount.run(|client| client.sync(handle.0)));
    }

    fn fsyncdir(&self, _: &Call, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        done(reply, self.mount.run(|client| client.call(Request::Sync(client.file(inode.0)?))));
    }

    fn opendir(&self, _: &Call, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        // Only an open makes the kernel look a stale path up again, so the listing starts here.
        match self.mount.run(|client| client.start_listing(inode.0)) {
            Ok(()) => reply.opened(FileHandle(0), FopenFlags::empty()),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdir(
        &self, _: &Call, folder: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory,
    ) {
        let listed = self.mount.run(|client| client.list(folder.0, offset, |_, entry, _| {
            let (attr, name) = (convert::attr(&entry.attr), OsStr::from_bytes(&entry.name));
            reply.add(attr.ino, entry.offset, attr.kind, name)
        }));
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn readdirplus(
        &self, _: &Call, folder: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.mount.run(|client| client.list(folder.0, offset, |nodes, entry, lease| {
            let (attr, name) = (convert::attr(&entry.attr), OsStr::from_bytes(&entry.name));
            let mut add = |time, generation| {
                reply.add(attr.ino, entry.offset, name, &time, &attr, Generation(generation))
            };
            if name == "." || name == ".." {
                return add(Default::default(), 0);
            }
            let it = Described::from(nodes.remember(link(folder, name), entry.attr, lease));
            let is_full = add(it.time, it.generation);
            nodes.forget(attr.ino.0, is_full.into());
            is_full
        }));
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn statfs(&self, _: &Call, _: INodeNo, reply: ReplyStatfs) {
        match self.mount.run(|client| client.call(Request::Space)) {
            Ok(Answer::Space { total_bytes, free_bytes }) => {
                let [all, free] = [total_bytes, free_bytes].map(|it| it / u64::from(BLOCK_BYTES));
                reply.statfs(all, free, free, all, free, BLOCK_BYTES, 255, BLOCK_BYTES);
            }
            other => reply.error(errno(other.err().unwrap_or(Errno::IO))),
        }
    }

    fn getlk(
        &self, _: &Call, _: INodeNo, handle: FileHandle, owner: fuser::LockOwner, start: u64,
        end: u64, kind: i32, _: u32, reply: ReplyLock,
    ) {
        let (owner, lock) = (LockOwner::Posix(owner.0), convert::lock(kind, start, end));
        match self.mount.run(|client| client.test_lock(handle.0, owner, lock)) {
            Ok(None) => reply.locked(0, 0, libc::F_UNLCK, 0),
            Ok(Some(it)) if it.kind == LockKind::Shared => {
                reply.locked(it.start, it.end, libc::F_RDLCK, 0);
            }
            Ok(Some(it)) => reply.locked(it.start, it.end, libc::F_WRLCK, 0),
            Err(error) => reply.error(errno(error)),
        }
    }

    fn setlk(
        &self, call: &Call, inode: INodeNo, handle: FileHandle, owner: fuser::LockOwner, start: u64,
        end: u64, kind: i32, _: u32, waits: bool, reply: ReplyEmpty,
    ) {
        let (owner, lock) = (LockOwner::Posix(owner.0), convert::lock(kind, start, end));
        let wanted = Wanted { inode: inode.0, handle: handle.0, owner, lock, waits };
        self.waiters.lock(&self.mount, call.request_id(), wanted, reply);
    }

    fn flock(
        &self, call: &Call, inode: INodeNo, handle: FileHandle, owner: fuser::LockOwner, kind: i32,
        _: u32, waits: bool, reply: ReplyEmpty,
    ) {
        let (owner, lock) = (LockOwner::Flock(owner.0), convert::lock(kind, 0, u64::MAX));
        let wanted = Wanted { inode: inode.0, handle: handle.0, owner, lock, waits };
        self.waiters.lock(&self.mount, call.request_id(), wanted, reply);
    }
}
