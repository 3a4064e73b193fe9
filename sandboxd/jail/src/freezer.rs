//! Freezes or kills all of a daemon's jails at once, which is how a cluster node fences itself.
//!
//! The pager does the freezing. It runs in a side cgroup, outside both the daemon's cgroup and the
//! jails' parent cgroup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cgroup::{Cgroup, cgroup_name, parent_cgroup};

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

fn side_cgroup(folder: &Path) -> Result<Cgroup> {
    Ok(Cgroup::root()?.child(&format!("{}-pager", cgroup_name(folder))))
}

/// Moves this process out of the daemon's cgroup, so that systemd doesn't kill it with the daemon.
pub fn enter_side_cgroup(folder: &Path) -> Result<()> {
    let cgroup = side_cgroup(folder)?;
    cgroup.create()?;
    Ok(cgroup.folders().iter().try_for_each(|it| fs::write(it.join("cgroup.procs"), "0"))?)
}

/// Whether a process in the side cgroup may hold a [`Freezer`]. If so, the jails' parent cgroup
/// must not be removed: the open file would not freeze a new cgroup of the same name.
pub(crate) fn has_side_cgroup(folder: &Path) -> bool {
    side_cgroup(folder).is_ok_and(|cgroup| cgroup.folders().iter().any(|it| it.exists()))
}

/// Destroys the side cgroup, and also removes the jails' parent cgroup if that is empty.
pub async fn remove_side_cgroup(folder: &Path) -> Result<()> {
    side_cgroup(folder)?.destroy().await?;
    let _ = parent_cgroup(folder)?.remove();
    Ok(())
}
