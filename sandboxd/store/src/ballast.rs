//! A file that holds some room in the data folder. On a full disk the way to make room is to kill a
//! sandbox, and that must first be written to the database.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate};

const BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Ballast(pub PathBuf);

impl Ballast {
    /// Grows the file to its full size, unless the database may be about to need that room.
    pub async fn refill(&self) {
        let path = self.0.clone();
        let refill = move || {
            let file = File::options().append(true).create(true).open(path)?;
            let space = rustix::fs::fstatvfs(&file)?;
            if file.metadata()?.len() < BYTES && space.f_bavail * space.f_frsize >= 2 * BYTES {
                fallocate(&file, FallocateFlags::empty(), 0, BYTES)?;
            }
            io::Result::Ok(())
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(refill).await {
            tracing::warn!("reserving room in {}: {error}", self.0.display());
        }
    }

    /// Frees an eighth of the full size, and says whether there was anything to free.
    pub async fn release_some(&self) -> bool {
        let path = self.0.clone();
        let release = move || {
            let (length, file) =
                (fs::metadata(&path)?.len(), File::options().write(true).open(path)?);
            file.set_len(length.saturating_sub(BYTES / 8))?;
            // ext4 reuses blocks only once their release is in its journal.
            file.sync_all().map(|()| length > 0)
        };
        matches!(tokio::task::spawn_blocking(release).await, Ok(Ok(true)))
    }
}
