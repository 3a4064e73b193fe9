//! A folder of hard links to the files of a backup or an export. They keep those files while they are archived, so
//! the daemon's garbage collection has to wait only until they are made.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use walkdir::WalkDir;

const FILES: &str = "files";
const CLEANING_INTERVAL: Duration = Duration::from_secs(30);

/// Its files are removed when it is dropped.
pub struct Staging {
    pub folder: PathBuf,
    _lock: File,
}

impl Staging {
    pub fn folder_in(parent: &Path) -> PathBuf {
        parent.join(FILES)
    }

    pub fn create(parent: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        let lock = File::open(parent)?;
        lock.try_lock()
            .ok()
            .context("another backup, export or import is under way in this data folder")?;
        let folder = Self::folder_in(parent);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        Ok(Self { folder, _lock: lock })
    }
}

/// Removes the links of a backup that was killed, since they keep deleted files. It never returns.
pub async fn keep_removing_abandoned(parent: PathBuf) {
    loop {
        if parent.join(FILES).exists() {
            let parent = parent.clone();
            // This fails while that backup is still under way.
            let _ = tokio::task::spawn_blocking(move || Staging::create(&parent).map(drop)).await;
        }
        tokio::time::sleep(CLEANING_INTERVAL).await;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Gives the file or the folder `source` a copy of the same name in `staging`. Files that go meanwhile
/// are left out, since they belong to a snapshot or a template that has failed or is unfinished.
pub fn link_tree(source: &Path, staging: &Path) -> Result<()> {
    let parent = source.parent().context("it has no parent")?;
    for entry in WalkDir::new(source) {
        let (path, linked) = match entry {
            Ok(entry) => (
                entry.path().into(),
                link(entry.path(), &staging.join(entry.path().strip_prefix(parent)?)),
            ),
            Err(error) => (error.path().unwrap_or(source).to_owned(), Err(error.into())),
        };
        if linked.as_ref().is_err_and(|it| it.kind() != ErrorKind::NotFound || path.exists()) {
            linked.with_context(|| format!("linking {}", path.display()))?;
        }
    }
    Ok(())
}

fn link(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.metadata()?;
    if found.is_dir() {
        return fs::create_dir(to).and_then(|()| fs::set_permissions(to, found.permissions()));
    }
    fs::hard_link(from.canonicalize()?, to).map_err(|error| match error.kind() {
        ErrorKind::CrossesDevices => io::Error::other(
            "it is on another file system than the data folder; stop the daemon, and copy both",
        ),
        _ => error,
    })
}
