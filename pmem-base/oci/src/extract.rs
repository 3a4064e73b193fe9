//! Extracts a tar into this process's root. [`crate::unpacker`] has chrooted into the target tree,
//! so no name or link can lead outside it.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, mknodat, utimensat,
};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

/// Far below what overflows the stack of a program that walks the tree.
const MAX_DEPTH: usize = 256;
const MAX_PATH_BYTES: usize = 4096;
const BLOCK: u64 = 4096;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// An image's layer, whose whiteouts remove what earlier layers have left.
    Layer,
    /// The upper folder of an overlay, whose whiteouts are kept for the next mount.
    Overlay,
    /// A volume's files, in which no name has a special meaning.
    Volume,
    /// Files that are only read back. They get no owner, mode or attribute.
    Plain,
}

/// The remaining budget for unpacking.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UnpackLimits {
    pub bytes: u64,
    pub files: u64,
}

pub fn extract(kind: Kind, tar: impl Read, room: &mut UnpackLimits) -> Result<()> {
    let mut layer = Extraction { kind, room, written: HashSet::new(), folders: Vec::new() };
    for entry in Archive::new(tar).entries()? {
        let mut entry = entry.context("reading the archive")?;
        let longest =
            entry.path_bytes().len().max(entry.link_name_bytes().unwrap_or_default().len());
        ensure!(longest <= MAX_PATH_BYTES, "a name in the archive has over {MAX_PATH_BYTES} bytes");
        let name = entry.path()?.into_owned();
        layer.apply(&name, &mut entry).with_context(|| format!("unpacking {name:?}"))?;
    }
    for (folder, seconds) in layer.folders {
        // A later entry may have removed it.
        let _ = set_time(&folder, seconds);
    }
    Ok(())
}

struct Extraction<'a> {
    kind: Kind,
    room: &'a mut UnpackLimits,
    /// The paths that this archive has created, with their parent folders. The archive's own
    /// whiteouts don't remove these.
    written: HashSet<PathBuf>,
    /// Folders with their modification times, which are set last because each new child changes
    /// them.
    folders: Vec<(PathBuf, u64)>,
}

impl Extraction<'_> {
    fn apply(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        ensure!(
            name.components().all(|part| part != Component::ParentDir),
            "its name leads out of the tree"
        );
        self.take(entry.size())?;
        let header = entry.header().clone();
        let (Some(folder), Some(leaf)) = (name.parent(), name.file_name()) else {
            return Ok(());
        };
        if header.entry_type() == EntryType::XGlobalHeader {
            return Ok(());
        }
        let folder = self.make_folder(folder)?;
        if self.kind == Kind::Layer && leaf.as_bytes() == OPAQUE {
            return Ok(self.empty(&folder)?);
        }
        if let (Kind::Layer, Some(hidden)) = (self.kind, leaf.as_bytes().strip_prefix(WHITEOUT)) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "it is a whiteout of no file");
            return Ok(self.hide(&folder.join(std::ffi::OsStr::from_bytes(hidden)))?);
        }

        let path = folder.join(leaf);
        let stays = header.entry_type().is_dir() && is_folder(&path);
        if !stays {
            remove(&path)?;
        }
        self.written.insert(path.clone());
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match header.entry_type() {
            EntryType::Directory if stays => {}
            EntryType::Directory => fs::create_dir(&path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let written = io::copy(entry, &mut File::create_new(&path)?)?;
                ensure!(written == entry.size(), "the archive ends in the middle of it");
            }
            EntryType::Symlink => symlink(target, &path)?,
            EntryType::Link => {
                return fs::hard_link(&target, &path)
                    .with_context(|| format!("linking it to {target:?}"));
            }
            EntryType::Fifo if self.kind != Kind::Plain => {
                mknodat(CWD, &path, FileType::Fifo, Mode::RUSR, 0)?
            }
            // A character device 0:0 is overlayfs's whiteout. It gives access to nothing, and
            // creating it needs no privilege.
            EntryType::Char if self.kind == Kind::Overlay => {
                return Ok(mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0)?);
            }
            // A guest has its own /dev.
            EntryType::Char | EntryType::Block | EntryType::Fifo => return Ok(()),
            other => bail!("it has the unknown type {other:?}"),
        }
        if self.kind == Kind::Plain {
            return Ok(());
        }

        // In this order, since a change of owner clears setuid bits and capabilities.
        lchown(&path, Some(header.uid()?.try_into()?), Some(header.gid()?.try_into()?))?;
        if !header.entry_type().is_symlink() {
            fs::set_permissions(&path, Permissions::from_mode(header.mode()? & 0o7777))?;
            self.set_attributes(&path, entry)?;
        }
        if header.entry_type().is_dir() {
            self.folders.push((path, header.mtime()?));
            return Ok(());
        }
        set_time(&path, header.mtime()?)
    }

    fn take(&mut self, bytes: u64) -> Result<()> {
        let bytes = bytes.div_ceil(BLOCK).max(1).saturating_mul(BLOCK);
        let UnpackLimits { bytes: left, files } = *self.room;
        self.room.bytes = left
            .checked_sub(bytes)
            .context("the files are too large for builds.max_unpacked_mib, or for the storage that the team has left")?;
        self.room.files =
            files.checked_sub(1).context("there are too many files (builds.max_files)")?;
        Ok(())
    }

    /// Creates the folder `name` and its parents, and returns its path with all symlinks resolved.
    fn make_folder(&mut self, name: &Path) -> Result<PathBuf> {
        let mut folder = PathBuf::from("/");
        for part in name.components().filter(|part| matches!(part, Component::Normal(_))) {
            folder.push(part);
            match fs::symlink_metadata(&folder) {
                Ok(found) if found.is_symlink() => {
                    folder = folder.canonicalize().context("following a link on its way")?
                }
                Ok(_) => {}
                Err(_) => {
                    self.take(0)?;
                    fs::create_dir(&folder)?;
                }
            }
            ensure!(
                folder.components().count() <= MAX_DEPTH,
                "it is over {MAX_DEPTH} folders deep"
            );
            self.written.insert(folder.clone());
        }
        Ok(folder)
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        match self.written.contains(path) {
            false => remove(path),
            true if is_folder(path) => self.empty(path),
            true => Ok(()),
        }
    }

    fn empty(&self, folder: &Path) -> io::Result<()> {
        fs::read_dir(folder)?.try_for_each(|child| self.hide(&child?.path()))
    }

    fn set_attributes(&self, path: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record
                .context("an extended attribute of it is malformed, or holds a line break")?;
            let Some(name) = record.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr."))
            else {
                continue;
            };
            let is_kept = match name {
                "security.capability" | "system.posix_acl_access" | "system.posix_acl_default" => {
                    true
                }
                "trusted.overlay.opaque" | "trusted.overlay.redirect" => self.kind == Kind::Overlay,
                _ => name.starts_with("user."),
            };
            if is_kept {
                lsetxattr(path, name, record.value_bytes(), XattrFlags::empty())
                    .with_context(|| format!("setting its attribute '{name:.255}'"))?;
            }
        }
        Ok(())
    }
}

fn is_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}

fn remove(path: &Path) -> io::Result<()> {
    match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn set_time(path: &Path, seconds: u64) -> Result<()> {
    let time = Timespec { tv_sec: seconds.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
