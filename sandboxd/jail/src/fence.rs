//! Stops everything in a daemon's jails at once, from a process that lies beside them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cgroup::Cgroup;
use crate::pool::{cgroup_name, parent_cgroup};

/// It goes on working after its process has given up root.
#[derive(Debug)]
pub struct Freezer(File);

impl Freezer {
    /// For the slots in `folder`, and the browsers beside them.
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

/// Frozen or not.
pub async fn kill_all(folder: &Path) -> Result<()> {
    parent_cgroup(folder)?.empty().await
}

fn side_cgroup(folder: &Path) -> Result<Cgroup> {
    Ok(Cgroup::root()?.child(&format!("{}-pager", cgroup_name(folder))))
}

/// Takes this process out of the daemon's group, with which systemd would kill it.
pub fn enter_side_cgroup(folder: &Path) -> Result<()> {
    let cgroup = side_cgroup(folder)?;
    cgroup.create()?;
    Ok(cgroup.folders().iter().try_for_each(|it| fs::write(it.join("cgroup.procs"), "0"))?)
}

/// Whether a process beside the jails may hold a [`Freezer`]. Their parent group must then stay: the
/// freezer would not stop a new one of the same name.
pub(crate) fn is_guarded(folder: &Path) -> bool {
    side_cgroup(folder).is_ok_and(|cgroup| cgroup.folders().iter().any(|it| it.exists()))
}

/// The jails' parent group goes too, if it is empty.
pub async fn remove_side_cgroup(folder: &Path) -> Result<()> {
    side_cgroup(folder)?.destroy().await?;
    let _ = parent_cgroup(folder)?.remove();
    Ok(())
}
