//! Freezes or kills all of a daemon's jails at once, which is how a cluster node fences itself.
//!
//! The pager does the freezing. It runs in a side cgroup, outside both the daemon's cgroup and the
//! jails' parent cgroup.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cgroup::parent_cgroup;
use crate::side_cgroup::SideCgroup;

/// An open `cgroup.freeze` file of the jails' parent cgroup. It keeps working after the process has
/// dropped root.
#[derive(Debug)]
pub struct Freezer(File);

impl Freezer {
    /// Opens the freezer for the slots in `folder` and the browser jails that share their parent
    /// cgroup.
    pub fn open(folder: &Path) -> Result<Self> {
        let cgroup = parent_cgroup(folder)?;
        cgroup.create_as_parent()?;
        let open = |it: &_| File::options().write(true).open(Path::join(it, "cgroup.freeze")).ok();
        let file = cgroup.folders().iter().find_map(|folder| open(folder));
        file.map(Self).context("a cluster's nodes need cgroup v2, alone or beside v1")
    }

    pub fn set(&self, is_frozen: bool) -> io::Result<()> {
        self.0.write_all_at(if is_frozen { b"1" } else { b"0" }, 0)
    }
}

/// Kills every process in the jails of `folder`, even if they are frozen.
pub async fn kill_all(folder: &Path) -> Result<()> {
    parent_cgroup(folder)?.empty().await
}

/// Destroys the pager's cgroup, and also removes the jails' parent cgroup if that is empty.
pub async fn remove_pagers_cgroup(folder: &Path) -> Result<()> {
    SideCgroup::Pager.destroy(folder).await?;
    let _ = parent_cgroup(folder)?.remove();
    Ok(())
}
