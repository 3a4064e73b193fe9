//! The cgroups of helper processes that outlive the daemon. They lie outside the daemon's cgroup,
//! so that systemd doesn't kill them with it, and outside the jails' parent cgroup.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::cgroup::{Cgroup, cgroup_name};

/// Each method takes the folder of the daemon's slots.
#[derive(Clone, Copy, Debug)]
pub enum SideCgroup {
    Pager,
    Volumes,
}

impl SideCgroup {
    fn of(self, folder: &Path) -> Result<Cgroup> {
        let suffix = match self {
            Self::Pager => "pager",
            Self::Volumes => "volumes",
        };
        Ok(Cgroup::root()?.child(&format!("{}-{suffix}", cgroup_name(folder))))
    }

    /// Moves this process there.
    pub fn enter(self, folder: &Path) -> Result<()> {
        let cgroup = self.of(folder)?;
        cgroup.create()?;
        Ok(cgroup.folders().iter().try_for_each(|it| fs::write(it.join("cgroup.procs"), "0"))?)
    }

    pub(crate) fn exists(self, folder: &Path) -> bool {
        self.of(folder).is_ok_and(|cgroup| cgroup.folders().iter().any(|it| it.exists()))
    }

    /// Kills what is in it, and removes it.
    pub async fn destroy(self, folder: &Path) -> Result<()> {
        self.of(folder)?.destroy().await
    }
}
