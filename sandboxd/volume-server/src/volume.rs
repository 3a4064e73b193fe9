//! What all sessions of one server share.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard, RwLock};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, getrlimit};
use volume_protocol::{Attr, FileId, Ownership};

use crate::leases::Leases;
use crate::space::{ENTRY_BYTES, Space, in_blocks};
use crate::tree::Tree;

#[derive(Debug)]
pub struct Volume {
    pub tree: Tree,
    pub space: Space,
    pub leases: Leases,
    /// Whether other processes can change its files.
    pub is_shared: bool,
    /// Held during each change, so that the sizes before and after it are its own.
    changing: Mutex<()>,
    /// Keeps a file from losing its last name between being found and getting its handle.
    pub naming: RwLock<()>,
    open_files: Mutex<HashMap<FileId, OpenFile>>,
    /// How many more handles all sessions together may have. The daemon must always get through.
    spare_handles: AtomicUsize,
}

#[derive(Debug, Default)]
struct OpenFile {
    handles: usize,
    /// What it still counts for, although it has been deleted.
    deleted_bytes: i64,
}

/// The right to change the volume, which one thread has at a time.
#[derive(Debug)]
pub struct Writer<'a> {
    pub volume: &'a Volume,
    _guard: MutexGuard<'a, ()>,
}

/// An open file. Its space is counted until the last of these is dropped, even if it is deleted.
#[derive(Debug)]
pub struct Handle<'a> {
    pub fd: OwnedFd,
    pub id: FileId,
    volume: &'a Volume,
}

impl Volume {
    pub fn new(tree: Tree, is_shared: bool) -> Self {
        let (space, leases, changing, naming, open_files) = Default::default();
        let descriptors = getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok());
        let spare_handles = AtomicUsize::new(descriptors.unwrap_or(usize::MAX) / 2);
        Self { tree, space, leases, is_shared, changing, naming, open_files, spare_handles }
    }

    pub fn writer(&self) -> Writer<'_> {
        Writer { volume: self, _guard: self.changing.lock() }
    }

    pub fn handle(&self, fd: OwnedFd, id: FileId) -> Result<Handle<'_>> {
        let take = |spare: usize| spare.checked_sub(1);
        self.spare_handles.fetch_update(Relaxed, Relaxed, take).map_err(|_| Errno::NFILE)?;
        self.open_files.lock().entry(id).or_default().handles += 1;
        Ok(Handle { fd, id, volume: self })
    }

    /// Measures the volume, for a count that a crash may have left wrong. Changes wait meanwhile.
    pub fn recount(&self) -> Result<()> {
        let Some(trash) = &self.tree.trash else { return Ok(()) };
        let (_writer, top) = (self.writer(), self.tree.at(b"", None)?);
        // The first block of its top folder is free.
        let (mut bytes, mut linked) =
            (in_blocks(top.attr.size.saturating_sub(ENTRY_BYTES)), HashSet::new());
        for folder in [&top.fd, trash] {
            self.tree.walk_below(folder, |_, attr: &Attr| {
                let is_new =
                    attr.links <= 1 || attr.is(Ownership::FOLDER) || linked.insert(attr.id);
                bytes = bytes
                    .saturating_add(in_blocks(ENTRY_BYTES + if is_new { attr.size } else { 0 }));
                Ok::<Option<()>, Errno>(None)
            })?;
        }
        let open_files = self.open_files.lock();
        self.space.set_size(bytes + open_files.values().map(|it| it.deleted_bytes).sum::<i64>());
        Ok(())
    }

    /// Takes bytes of a file that has no name off the count, as soon as nobody has it open.
    pub fn free_when_closed(&self, file: FileId, bytes: i64) {
        match self.open_files.lock().get_mut(&file) {
            Some(open) => open.deleted_bytes += bytes,
            None => self.space.record(-bytes),
        }
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        self.volume.spare_handles.fetch_add(1, Relaxed);
        let mut all = self.volume.open_files.lock();
        let open = all.get_mut(&self.id).expect("each handle is counted");
        open.handles -= 1;
        if open.handles == 0 {
            self.volume.space.record(-open.deleted_bytes);
            all.remove(&self.id);
        }
    }
}
