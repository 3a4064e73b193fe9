//! The changes that a client can make. Each checks that there is room, and counts what it has used.

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    XattrFlags, chmod, fsync, ftruncate, linkat, mkdirat, mknodat, openat, renameat_with, setxattr,
    symlinkat, unlinkat, utimensat,
};
use rustix::io::{Errno, ReadWriteFlags, Result, pwritev2};
use volume_protocol::{Attr, Changes, NewTime, Ownership, RenameMode};

use crate::ownership;
use crate::space::{ENTRY_BYTES, in_blocks};
use crate::tree::{Found, MAX_PATH_BYTES, Name};
use crate::volume::Writer;

/// As on ext4.
const MAX_FILE_BYTES: u64 = 16 << 40;
const ENTRY: i64 = ENTRY_BYTES.cast_signed();
const SETGID: u32 = 0o2000;
/// A guest must not leave a setuid program in one of the host's folders.
const HOST_PERMISSIONS: u32 = 0o1777;

/// A name in a folder.
#[derive(Debug)]
pub struct Place {
    pub folder: Found,
    pub name: Name,
}

impl Writer<'_> {
    /// Returns the new file, which is open for writing if it is a regular one.
    pub fn make(&self, place: &Place, mut ownership: Ownership, target: &[u8]) -> Result<Found> {
        let (tree, folder) = (&self.volume.tree, place.folder.attr.ownership);
        let kind = FileType::from_raw_mode(ownership.mode);
        if target.len() > MAX_PATH_BYTES || kind.is_symlink() == target.is_empty() {
            return Err(Errno::INVAL);
        }
        if folder.mode & SETGID != 0 {
            ownership.gid = folder.gid;
            ownership.mode |= if kind.is_dir() { SETGID } else { 0 };
        }
        if tree.is_volume() && !kind.is_dir() && !kind.is_file() {
            // Nobody must see it as the regular file that it is at first.
            let (staged, file) = self.stage(ownership)?;
            // A sync of its folder would not cover its target.
            let written = self.write(&file, None, target).and_then(|_| fsync(&file.fd));
            let made = written.and_then(|()| self.publish(&staged, place, false));
            return made
                .inspect_err(|_| self.discard(staged))
                .and_then(|()| tree.describe(file.fd));
        }
        self.create(&place.folder.fd, &place.name, ownership, target)
    }

    /// Creates a file in the trash.
    pub fn stage(&self, ownership: Ownership) -> Result<(Name, Found)> {
        let (trash, name) = (self.trash()?, Name::unique());
        if FileType::from_raw_mode(ownership.mode).is_dir() {
            return Err(Errno::ISDIR);
        }
        let file = self.create(trash, &name, ownership, b"")?;
        Ok((name, file))
    }

    /// Moves a file out of the trash.
    pub fn publish(&self, staged: &Name, to: &Place, replaces: bool) -> Result<()> {
        let trash = self.trash()?;
        if replaces {
            return self.move_over(trash, staged, to, RenameFlags::empty());
        }
        // NFS has no rename that refuses to replace.
        linkat(trash, &**staged, &to.folder.fd, &*to.name, AtFlags::empty())?;
        unlinkat(trash, &**staged, AtFlags::empty())
    }

    /// Deletes a file that was never published. If this fails, a later sweep takes it.
    pub fn discard(&self, staged: Name) {
        let _ = self.trash().and_then(|trash| self.remove(trash, &staged, false));
    }

    pub fn trash(&self) -> Result<&OwnedFd> {
        self.volume.tree.trash.as_ref().ok_or(Errno::OPNOTSUPP)
    }

    fn create(
        &self,
        folder: &OwnedFd,
        name: &Name,
        ownership: Ownership,
        target: &[u8],
    ) -> Result<Found> {
        let (tree, kind) = (&self.volume.tree, FileType::from_raw_mode(ownership.mode));
        self.volume.space.check(ENTRY)?;
        let private = if kind.is_dir() { 0o700 } else { 0o600 };
        let mode = if tree.is_volume() { private } else { ownership.mode & HOST_PERMISSIONS };
        let mode = Mode::from_raw_mode(mode);
        let child = || tree.child(folder, name).map(|found| found.fd);
        let fd = match kind {
            FileType::Directory => mkdirat(folder, &**name, mode).and_then(|()| child()),
            _ if kind.is_file() || tree.is_volume() => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                openat(folder, &**name, flags, mode)
            }
            FileType::Symlink => symlinkat(target, folder, &**name).and_then(|()| child()),
            FileType::Fifo | FileType::Socket => {
                mknodat(folder, &**name, kind, mode, 0).and_then(|()| child())
            }
            _ => Err(Errno::PERM),
        }?;
        let owned = if tree.is_volume() { self.set_ownership(&fd, ownership) } else { Ok(()) };
        let made = owned.and_then(|()| tree.describe(fd)).inspect_err(|_| {
            let _ = unlinkat(folder, &**name, removal(kind.is_dir()));
        })?;
        self.volume.space.record(ENTRY + in_blocks(made.attr.size));
        Ok(made)
    }

    pub fn link(&self, file: &Found, place: &Place) -> Result<Attr> {
        let tree = &self.volume.tree;
        self.volume.space.check(ENTRY)?;
        let from = tree.path_of(&file.fd);
        linkat(CWD, from, &place.folder.fd, &*place.name, AtFlags::SYMLINK_FOLLOW)?;
        self.volume.space.record(ENTRY);
        tree.attr(&file.fd)
    }

    pub fn remove(&self, folder: impl AsFd, name: &Name, is_folder: bool) -> Result<()> {
        let removed = self.volume.tree.child(&folder, name)?.attr;
        let _naming = self.volume.naming.write();
        unlinkat(folder, &**name, removal(is_folder))?;
        self.count_removal(&removed);
        Ok(())
    }

    pub fn rename(&self, from: &Place, to: &Place, mode: RenameMode) -> Result<()> {
        let (folder, name) = (&from.folder.fd, &from.name);
        // A folder may grow by it, and never shrinks again.
        if from.folder.attr.id != to.folder.attr.id
            && self.volume.tree.child(&to.folder.fd, &to.name).is_err()
        {
            self.volume.space.check(ENTRY)?;
        }
        match mode {
            RenameMode::Replace => self.move_over(folder, name, to, RenameFlags::empty()),
            RenameMode::NoReplace => self.move_over(folder, name, to, RenameFlags::NOREPLACE),
            RenameMode::Exchange => {
                renameat_with(folder, &**name, &to.folder.fd, &*to.name, RenameFlags::EXCHANGE)
            }
        }
    }

    fn move_over(&self, from: &OwnedFd, name: &Name, to: &Place, flags: RenameFlags) -> Result<()> {
        let tree = &self.volume.tree;
        let moved = tree.child(from, name)?.attr;
        let replaced = tree.child(&to.folder.fd, &to.name).map(|found| found.attr).ok();
        let _naming = self.volume.naming.write();
        renameat_with(from, &**name, &to.folder.fd, &*to.name, flags)?;
        // A rename between two links to one file does nothing.
        replaced.iter().filter(|it| it.id != moved.id).for_each(|it| self.count_removal(it));
        Ok(())
    }

    /// Takes the attributes that the file had before it lost a name.
    fn count_removal(&self, file: &Attr) {
        self.volume.space.record(-ENTRY);
        if file.is(Ownership::FOLDER) || file.links <= 1 {
            self.volume.free_when_closed(file.id, in_blocks(file.size));
        }
    }

    /// With no offset, it appends.
    pub fn write(&self, file: &Found, offset: Option<u64>, data: &[u8]) -> Result<Attr> {
        let start = offset.unwrap_or(file.attr.size);
        self.check_size(file, start.saturating_add(data.len() as u64).max(file.attr.size))?;
        let flags = if offset.is_some() { ReadWriteFlags::empty() } else { ReadWriteFlags::APPEND };
        let (mut done, mut result) = (0, Ok(()));
        while done < data.len() && result.is_ok() {
            let written =
                pwritev2(&file.fd, &[IoSlice::new(&data[done..])], start + done as u64, flags);
            result = written.map(|count| done += count);
        }
        result.and(self.count_growth(file))
    }

    /// `is_handle` says whether the file is open for writing, whatever its mode has become since.
    pub fn change(&self, file: &Found, is_handle: bool, changes: Changes) -> Result<Attr> {
        let (tree, old) = (&self.volume.tree, file.attr.ownership);
        if let Some(size) = changes.size {
            self.check_size(file, size)?;
            match is_handle {
                true => ftruncate(&file.fd, size)?,
                false => ftruncate(tree.open(file, true)?, size)?,
            }
            self.count_growth(file)?;
        }
        let permissions = changes.permissions.unwrap_or(old.mode) & Ownership::PERMISSIONS;
        let (uid, gid) = (changes.uid.unwrap_or(old.uid), changes.gid.unwrap_or(old.gid));
        let new = Ownership { uid, gid, mode: old.mode & Ownership::TYPE | permissions, ..old };
        if tree.is_volume() && changes.permissions.or(changes.uid).or(changes.gid).is_some() {
            // The file system ignores a value that is the same, but the ctime must change.
            self.set_ownership(&file.fd, new)?;
            let private = if file.attr.is(Ownership::FOLDER) { 0o700 } else { 0o600 };
            chmod(tree.path_of(&file.fd), Mode::from_raw_mode(private))?;
        } else if changes.permissions.is_some() && !file.attr.is(Ownership::SYMLINK) {
            chmod(tree.path_of(&file.fd), Mode::from_raw_mode(permissions & HOST_PERMISSIONS))?;
        }
        if changes.accessed.or(changes.modified).is_some() {
            let [last_access, last_modification] = [changes.accessed, changes.modified].map(time);
            let times = Timestamps { last_access, last_modification };
            utimensat(CWD, tree.path_of(&file.fd), &times, AtFlags::empty())?;
        }
        tree.attr(&file.fd)
    }

    fn set_ownership(&self, fd: &OwnedFd, ownership: Ownership) -> Result<()> {
        let (path, text) = (self.volume.tree.path_of(fd), ownership::format(ownership));
        setxattr(path, ownership::ATTRIBUTE, text.as_bytes(), XattrFlags::empty())
    }

    fn check_size(&self, file: &Found, size: u64) -> Result<()> {
        if size > MAX_FILE_BYTES {
            return Err(Errno::FBIG);
        }
        self.volume.space.check(in_blocks(size) - in_blocks(file.attr.size))
    }

    /// Counts the growth of a file or a folder since it was found, and returns its new attributes.
    pub fn count_growth(&self, file: &Found) -> Result<Attr> {
        let attr = self.volume.tree.attr(&file.fd)?;
        let growth = in_blocks(attr.size) - in_blocks(file.attr.size);
        self.volume.space.record(growth);
        if attr.links == 0 {
            self.volume.free_when_closed(attr.id, growth);
        }
        Ok(attr)
    }
}

fn removal(is_folder: bool) -> AtFlags {
    if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() }
}

fn time(time: Option<NewTime>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(NewTime::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(NewTime::At(time)) => Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() },
    }
}
