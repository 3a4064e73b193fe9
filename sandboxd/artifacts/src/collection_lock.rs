//! Lets another process, such as a backup, keep a daemon from deleting or replacing any file of an
//! artifact. It is a lock on the folder of templates, which each pass of garbage collection shares.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

#[derive(Debug)]
pub struct CollectionLock {
    _folder: File,
}

impl CollectionLock {
    /// Blocks until the passes that are under way have ended. No other begins until this is dropped.
    pub fn exclusive(templates: &Path) -> io::Result<Self> {
        let folder = File::open(templates)?;
        folder.lock().map(|()| Self { _folder: folder })
    }

    /// Returns none if the pass must be left out.
    pub(crate) fn for_pass(templates: &Path) -> io::Result<Option<Self>> {
        let folder = File::open(templates)?;
        match folder.try_lock_shared() {
            Ok(()) => Ok(Some(Self { _folder: folder })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
