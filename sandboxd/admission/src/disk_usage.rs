//! Adds up what files take on disk. All of this blocks the thread.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;
use walkdir::WalkDir;

/// A file with several hard links counts once, where it is first seen.
#[derive(Clone, Debug, Default)]
pub struct DiskUsage {
    pub bytes: u64,
    pub files: u64,
    linked_inodes: HashSet<u64>,
}

impl DiskUsage {
    pub fn of(path: &Path) -> Self {
        let mut usage = Self::default();
        usage.add(path);
        usage
    }

    /// Adds a file, or a folder with all that is in it. Whatever is missing is left out.
    pub fn add(&mut self, path: &Path) {
        for entry in WalkDir::new(path).into_iter().flatten() {
            if let Ok(file) = entry.metadata()
                && file.is_file()
                && (file.nlink() == 1 || self.linked_inodes.insert(file.ino()))
            {
                self.bytes += file.blocks() * 512;
                self.files += 1;
            }
        }
    }
}

/// When an entry was last added to one of these folders, or removed from it.
pub fn last_change(folders: &[&Path]) -> Timestamp {
    let modified = |folder: &&Path| folder.metadata().ok()?.modified().ok()?.try_into().ok();
    folders.iter().filter_map(modified).max().unwrap_or_default()
}
