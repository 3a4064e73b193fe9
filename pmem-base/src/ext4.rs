//! Makes the empty disk that a template first boots on.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::tool;

/// Creates a sparse raw image that holds an empty ext4.
pub fn create_disk(path: &Path, bytes: u64) -> Result<()> {
    File::create_new(path)
        .and_then(|file| file.set_len(bytes))
        .with_context(|| format!("creating {}", path.display()))?;
    let mut mkfs = tool::command("mke2fs")?;
    mkfs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0"])
        // A disk never grows and is never repaired from a spare superblock. Room for growing and
        // those spares would add 4 MiB to each container's first snapshot.
        .args(["-O", "^resize_inode,sparse_super2"])
        // Holes already read as zeros, so nothing needs to be written to clear them.
        .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0"])
        .arg(std::path::absolute(path)?);
    tool::run("formatting the disk", mkfs).map(drop)
}
