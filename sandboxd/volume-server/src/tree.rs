//! Finds and reads the files below one folder. No path that a client gives is followed through a
//! symlink, into another mount, or out of that folder.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp, XattrFlags,
    getxattr, openat, openat2, readlinkat, setxattr, statx,
};
use rustix::io::{Errno, Result, pread};
use volume_protocol::{Attr, FileId, Listed, Ownership, ROOT_INODE, Time};

use crate::ownership;

/// In a volume's folder, this one has what clients see.
pub const FILES: &str = "files";
/// And this one has files that are not yet, or no longer, in there.
pub const TRASH: &str = "trash";
pub const MAX_PATH_BYTES: usize = 4095;
const MAX_NAME_BYTES: usize = 255;
const LISTED_AT_ONCE: usize = 256;
const MAX_WALK_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub struct Tree {
    root: OwnedFd,
    /// The device and the inode number of `root`.
    top: ((u32, u32), u64),
    /// A host's folder has none. Its files are plain ones, with no attribute of ours.
    pub trash: Option<OwnedFd>,
    /// Where this process sees `/proc/self/fd`.
    descriptors: &'static str,
}

/// A file, with its attributes as they were when it was found.
#[derive(Debug)]
pub struct Found {
    pub fd: OwnedFd,
    pub attr: Attr,
}

/// One part of a path.
#[derive(Debug)]
pub struct Name(CString);

impl Name {
    pub fn new(name: &[u8]) -> Result<Self> {
        match name {
            _ if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG),
            b"" | b"." | b".." => Err(Errno::INVAL),
            _ if name.contains(&b'/') => Err(Errno::INVAL),
            _ => CString::new(name).map(Self).map_err(|_| Errno::INVAL),
        }
    }

    /// For a file in the trash.
    pub fn unique() -> Self {
        Self::new(uuid::Uuid::new_v4().to_string().as_bytes()).expect("it is a valid name")
    }
}

impl std::ops::Deref for Name {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        &self.0
    }
}

/// Lets every user of a guest write to a new volume's top folder. It fails if the file system has
/// no extended attributes.
pub fn set_up_top_folder(folder: &Path) -> std::io::Result<()> {
    let text = ownership::format(Ownership::of_mode(Ownership::FOLDER | 0o777));
    Ok(setxattr(folder, ownership::ATTRIBUTE, text.as_bytes(), XattrFlags::empty())?)
}

impl Tree {
    pub fn new(folder: impl AsFd, is_volume: bool, descriptors: &'static str) -> Result<Self> {
        let open = |name| open_below(&folder, name);
        let root = open(if is_volume { FILES } else { "" }.as_bytes())?;
        let trash = is_volume.then(|| open(TRASH.as_bytes())).transpose()?;
        let top = statx(&root, c"", AtFlags::EMPTY_PATH, StatxFlags::INO)?;
        let top = ((top.stx_dev_major, top.stx_dev_minor), top.stx_ino);
        Ok(Self { root, top, trash, descriptors })
    }

    pub fn is_volume(&self) -> bool {
        self.trash.is_some()
    }

    /// A path that leads to exactly this file. Most calls take no descriptor of the kind `O_PATH`.
    pub fn path_of(&self, fd: impl AsFd) -> String {
        format!("{}{}", self.descriptors, fd.as_fd().as_raw_fd())
    }

    pub fn at(&self, path: &[u8], id: Option<FileId>) -> Result<Found> {
        match open_below(&self.root, path).and_then(|fd| self.describe(fd)) {
            Ok(found) if id.is_some_and(|id| id != found.attr.id) => Err(Errno::STALE),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) if id.is_some() => Err(Errno::STALE),
            other => other,
        }
    }

    pub fn child(&self, folder: impl AsFd, name: &Name) -> Result<Found> {
        self.describe(open_below(folder, name.to_bytes())?)
    }

    pub fn describe(&self, fd: OwnedFd) -> Result<Found> {
        Ok(Found { attr: self.attr(&fd)?, fd })
    }

    pub fn attr(&self, fd: impl AsFd) -> Result<Attr> {
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let found = statx(&fd, c"", AtFlags::EMPTY_PATH, wanted)?;
        let time = |it: StatxTimestamp| Time { seconds: it.tv_sec, nanos: it.tv_nsec };
        let (top_device, top_inode) = self.top;
        let inode = match found.stx_ino {
            // A subvolume of btrfs repeats the numbers of the one around it.
            inode if (found.stx_dev_major, found.stx_dev_minor) != top_device => {
                inode ^ (u64::from(found.stx_dev_minor) << 44)
            }
            inode if inode == top_inode => ROOT_INODE,
            ROOT_INODE => top_inode,
            inode => inode,
        };
        let born = Some(found.stx_btime).filter(|_| found.stx_mask & StatxFlags::BTIME.bits() != 0);
        let birth = born.map_or(0, |it| (it.tv_sec.cast_unsigned() << 30) | u64::from(it.tv_nsec));
        Ok(Attr {
            id: FileId { inode, birth },
            ownership: self.ownership(fd, found.stx_mode.into())?,
            links: found.stx_nlink,
            size: found.stx_size,
            accessed: time(found.stx_atime),
            modified: time(found.stx_mtime),
            changed: time(found.stx_ctime),
        })
    }

    fn ownership(&self, fd: impl AsFd, mode: u32) -> Result<Ownership> {
        let (plain, mut text) = (Ownership::of_mode(mode), [0; 64]);
        let is_folder = |mode| FileType::from_raw_mode(mode).is_dir();
        if !self.is_volume() || !(is_folder(mode) || FileType::from_raw_mode(mode).is_file()) {
            return Ok(plain);
        }
        let stored = match getxattr(self.path_of(fd), ownership::ATTRIBUTE, &mut text[..]) {
            Ok(length) => ownership::parse(&text[..length]),
            Err(Errno::NODATA) => None,
            Err(error) => return Err(error),
        };
        Ok(stored.filter(|it| is_folder(it.mode) == is_folder(mode)).unwrap_or(plain))
    }

    /// Opens a regular file or a folder. A host's FIFO would block, and its device isn't ours.
    pub fn open(&self, found: &Found, writes: bool) -> Result<OwnedFd> {
        if !found.attr.is(Ownership::REGULAR) && !found.attr.is(Ownership::FOLDER) {
            return Err(Errno::INVAL);
        }
        self.reopen(&found.fd, writes)
    }

    pub fn reopen(&self, fd: impl AsFd, writes: bool) -> Result<OwnedFd> {
        let access = if writes { OFlags::RDWR } else { OFlags::RDONLY };
        openat(rustix::fs::CWD, self.path_of(fd), access | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn read_link(&self, link: &Found) -> Result<Vec<u8>> {
        match readlinkat(&link.fd, c"", Vec::new()) {
            _ if !link.attr.is(Ownership::SYMLINK) => Err(Errno::INVAL),
            Ok(target) => Ok(target.into_bytes()),
            Err(_) => read(self.reopen(&link.fd, false)?, 0, MAX_PATH_BYTES),
        }
    }

    /// Returns some entries from `offset` on, and whether they are the last. `.` and `..` are among
    /// them, and both have the folder's own attributes.
    pub fn list(&self, folder: &Found, offset: u64) -> Result<(Vec<Listed>, bool)> {
        let (mut reader, mut entries) = (Dir::new(self.open(folder, false)?)?, Vec::new());
        reader.seek(offset.cast_signed())?;
        while entries.len() < LISTED_AT_ONCE {
            let Some(entry) = reader.read().transpose()? else { return Ok((entries, true)) };
            let (name, offset) = (entry.file_name().to_bytes(), entry.offset().cast_unsigned());
            let attr = match Name::new(name).map(|name| self.child(&folder.fd, &name)) {
                Ok(Ok(child)) => child.attr,
                Ok(Err(Errno::NOENT)) => continue,
                Ok(Err(error)) => return Err(error),
                Err(_) => folder.attr,
            };
            entries.push(Listed { name: name.to_vec().into(), attr, offset });
        }
        Ok((entries, false))
    }

    /// Shows each file to `visit` with its path, and a folder before what is in it, until `visit`
    /// returns something. It fails for a tree so deep and wide that it can't keep its way.
    pub fn walk<T, E: From<Errno>>(
        &self,
        visit: impl FnMut(&[u8], &Attr) -> std::result::Result<Option<T>, E>,
    ) -> std::result::Result<Option<T>, E> {
        self.walk_below(&self.root, visit)
    }

    pub fn walk_below<T, E: From<Errno>>(
        &self,
        top: &OwnedFd,
        mut visit: impl FnMut(&[u8], &Attr) -> std::result::Result<Option<T>, E>,
    ) -> std::result::Result<Option<T>, E> {
        let mut pending = vec![(Vec::new(), 0)];
        while let Some((folder, offset)) = pending.pop() {
            if pending.len() * folder.len() > MAX_WALK_BYTES {
                return Err(Errno::NAMETOOLONG.into());
            }
            let found = open_below(top, &folder).and_then(|fd| self.describe(fd));
            let (entries, is_last) = match found {
                Err(Errno::NOENT | Errno::NOTDIR) => continue,
                found => self.list(&found?, offset)?,
            };
            let rest = entries.last().filter(|_| !is_last);
            pending.extend(rest.map(|last| (folder.clone(), last.offset)));
            for entry in entries.iter().filter(|entry| Name::new(&entry.name).is_ok()) {
                let separator: &[u8] = if folder.is_empty() { b"" } else { b"/" };
                let path = [&folder, separator, &entry.name].concat();
                if let Some(result) = visit(&path, &entry.attr)? {
                    return Ok(Some(result));
                }
                if entry.attr.is(Ownership::FOLDER) {
                    pending.push((path, 0));
                }
            }
        }
        Ok(None)
    }
}

/// A symlink at the end of the path is opened itself.
fn open_below(folder: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let limits = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    openat2(folder, if path.is_empty() { b"." } else { path }, flags, Mode::empty(), limits)
}

/// The result is short only at the end of the file.
pub fn read(file: impl AsFd, offset: u64, size: usize) -> Result<Vec<u8>> {
    let (mut data, mut filled) = (vec![0; size], 0);
    while filled < size {
        match pread(&file, &mut data[filled..], offset.saturating_add(filled as u64))? {
            0 => break,
            count => filled += count,
        }
    }
    data.truncate(filled);
    Ok(data)
}
