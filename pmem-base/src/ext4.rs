//! Makes the empty disk that a template first boots on.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::tool;

/// Whether a kernel can enlarge the file system while it is mounted.
#[derive(Clone, Copy, Debug)]
pub enum Growth {
    Possible,
    /// It then has no spare superblocks, which each container's first snapshot would have to store.
    Never,
}

/// Creates a sparse raw image that holds an empty ext4.
pub fn create_disk(path: &Path, bytes: u64, growth: Growth) -> Result<()> {
    File::create_new(path)
        .and_then(|file| file.set_len(bytes))
        .with_context(|| format!("creating {}", path.display()))?;
    // A kernel that finds no `resize_inode` switches to `meta_bg`, which needs no room set aside.
    let features = match growth {
        Growth::Possible => "^resize_inode",
        Growth::Never => "^resize_inode,sparse_super2",
    };
    let mut mkfs = tool::command("mke2fs")?;
    mkfs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0", "-O", features])
        // Holes already read as zeros, so nothing needs to be written to clear them.
        .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0"])
        .arg(std::path::absolute(path)?);
    tool::run("formatting the disk", mkfs).map(drop)
}
