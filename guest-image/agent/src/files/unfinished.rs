//! Keeps apart the uploads that write to one path at the same time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::users::User;

static PATHS: Mutex<Vec<Weak<BusyPath>>> = Mutex::new(Vec::new());

/// A real path that some upload writes to.
struct BusyPath {
    path: PathBuf,
    /// The inode of the file there, if that is unfinished. Whoever writes to it holds this lock.
    unfinished: Mutex<Option<u64>>,
    /// Whether the unfinished upload must fail, and touch the file no more.
    is_abandoned: AtomicBool,
}

impl BusyPath {
    fn of(path: &Path) -> io::Result<Arc<Self>> {
        let (path, mut all) = (path.canonicalize()?, PATHS.lock());
        all.retain(|it| it.upgrade().is_some_and(|it| !it.is_abandoned()));
        Ok(all.iter().filter_map(Weak::upgrade).find(|it| it.path == path).unwrap_or_else(|| {
            let new = Arc::new(Self { path, unfinished: None.into(), is_abandoned: false.into() });
            all.push(Arc::downgrade(&new));
            new
        }))
    }

    fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed)
    }
}

/// Has the uploads below this real path that are under way fail, and leave their files.
pub fn keep_unfinished_files(folder: &Path) {
    for busy in PATHS.lock().iter().filter_map(Weak::upgrade) {
        busy.is_abandoned.fetch_or(busy.path.starts_with(folder), Ordering::Relaxed);
    }
}

/// A new file, which is removed when this is dropped, unless some upload to it has finished by then.
/// A client's retry may well finish before its first attempt is seen to have failed.
pub struct UnfinishedFile {
    file: File,
    inode: u64,
    busy: Arc<BusyPath>,
}

impl UnfinishedFile {
    /// Returns none if another upload has got there first.
    pub fn create(path: &Path, owner: &User) -> io::Result<Option<Self>> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let busy = BusyPath::of(path)?;
        let (mut unfinished, found) = (busy.unfinished.lock(), file.metadata()?);
        if *unfinished == Some(found.ino()) || found.len() > 0 || found.nlink() == 0 {
            return Ok(None);
        }
        *unfinished = Some(found.ino());
        drop(unfinished);
        let this = Self { file, inode: found.ino(), busy };
        fchown(&this.file, Some(owner.uid), Some(owner.gid))?;
        Ok(Some(this))
    }

    /// Runs `write`, which gives the file at `path` its whole content. An upload that has begun that
    /// file then counts as having finished just before, so the rest of it is discarded. If
    /// `write` fails, it may have spoiled that file, so that upload fails too.
    pub fn supersede(path: &Path, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let busy = BusyPath::of(path)?;
        let mut unfinished = busy.unfinished.lock();
        let written = write();
        if unfinished.take().is_some() && written.is_err() {
            busy.is_abandoned.store(true, Ordering::Relaxed);
            let _ = fs::remove_file(&busy.path);
        }
        written
    }

    pub fn write_with(&self, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        self.unless_superseded(|_| write(&self.file))
    }

    pub fn finish(self, label: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.unless_superseded(|unfinished| label().map(|()| *unfinished = None))
    }

    fn unless_superseded(
        &self,
        work: impl FnOnce(&mut Option<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut unfinished = self.busy.unfinished.lock();
        if self.busy.is_abandoned() {
            return Err(io::Error::other(
                "a restore, or another upload that failed, has cut it off",
            ));
        }
        if *unfinished == Some(self.inode) { work(&mut unfinished) } else { Ok(()) }
    }
}

impl Drop for UnfinishedFile {
    fn drop(&mut self) {
        let _ = self.unless_superseded(|unfinished| {
            *unfinished = None;
            // A command may have put a file of its own there.
            match fs::metadata(&self.busy.path)?.ino() == self.inode {
                true => fs::remove_file(&self.busy.path),
                false => Ok(()),
            }
        });
    }
}
