//! What all sessions of one server share.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use parking_lot::{Mutex, MutexGuard};
use volume_protocol::FileId;

use crate::leases::Leases;
use crate::space::Space;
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
    open_files: Mutex<HashMap<FileId, OpenFile>>,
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
        let (space, leases, changing, open_files) = Default::default();
        Self { tree, space, leases, is_shared, changing, open_files }
    }

    pub fn writer(&self) -> Writer<'_> {
        Writer { volume: self, _guard: self.changing.lock() }
    }

    pub fn handle(&self, fd: OwnedFd, id: FileId) -> Handle<'_> {
        self.open_files.lock().entry(id).or_default().handles += 1;
        Handle { fd, id, volume: self }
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
        let mut all = self.volume.open_files.lock();
        let open = all.get_mut(&self.id).expect("each handle is counted");
        open.handles -= 1;
        if open.handles == 0 {
            self.volume.space.record(-open.deleted_bytes);
            all.remove(&self.id);
        }
    }
}
