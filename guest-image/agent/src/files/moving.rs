//! Moves a file or a folder, also to another file system.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, mknodat, utimensat};
use walkdir::WalkDir;

use super::metadata::Labels;

/// Where the kernel can't rename, this copies and then removes, as `mv` does. If the copy fails,
/// both paths stay as they were.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        done => return done,
    }
    let beside = to.parent().unwrap_or(to);
    if beside.canonicalize()?.starts_with(from.canonicalize().unwrap_or(from.into()))
        && !from.is_symlink()
    {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a folder can't move into itself"));
    }
    let staging = tempfile::Builder::new().prefix(".sandboxd-").tempdir_in(beside)?;
    let copy = staging.path().join("copy");
    copy_tree(from, &copy)?;
    fs::rename(&copy, to)?;
    remove(from)
}

/// Removes a file, a link, or a folder with its contents.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => fs::remove_dir_all(path),
        done => done,
    }
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    let mut folders = Vec::new();
    for entry in WalkDir::new(from).follow_root_links(false) {
        let entry = entry?;
        let below = entry.path().strip_prefix(from).map_err(io::Error::other)?;
        let target = if entry.depth() == 0 { to.to_owned() } else { to.join(below) };
        let (source, found) = (entry.path(), fs::symlink_metadata(entry.path())?);
        match FileType::from_raw_mode(found.mode()) {
            FileType::Directory => {
                fs::create_dir(&target)?;
                folders.push((target, found));
                continue;
            }
            FileType::Symlink => symlink(fs::read_link(source)?, &target)?,
            FileType::RegularFile => {
                fs::copy(source, &target)?;
                Labels::read(source).write(&target)?;
            }
            kind => mknodat(CWD, &target, kind, Mode::empty(), found.rdev())?,
        }
        copy_attributes(&found, &target)?;
    }
    // Last, since adding to a folder changes its time.
    folders.iter().try_for_each(|(target, found)| copy_attributes(found, target))
}

fn copy_attributes(found: &Metadata, target: &Path) -> io::Result<()> {
    lchown(target, Some(found.uid()), Some(found.gid()))?;
    if !found.is_symlink() {
        fs::set_permissions(target, found.permissions())?;
    }
    let times = Timestamps {
        last_access: Timespec { tv_sec: found.atime(), tv_nsec: found.atime_nsec() },
        last_modification: Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() },
    };
    Ok(utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
