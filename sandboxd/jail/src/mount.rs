//! The mounts that a jail gets in addition to its root and its own folder. Each stays detached
//! until the jailer attaches it, so the host's mount table never changes.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};
use serde::{Deserialize, Serialize};

#[derive(Debug)]
pub struct Mount {
    pub(crate) tree: OwnedFd,
    pub(crate) target: Target,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Target {
    pub path: String,
    pub is_shared: bool,
}

impl Mount {
    /// Shares a host file or folder, read-only, at `path` inside the jail.
    pub fn shared(source: &Path, path: String) -> Result<Self> {
        let tree = mount::open_tree(
            CWD,
            source,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        );
        let tree = tree.with_context(|| format!("mounting {}", source.display()))?;
        Ok(Self { tree, target: Target { path, is_shared: true } })
    }

    /// Shares a detached mount that the caller has created, read-only, at `path` inside the jail.
    pub fn of(tree: OwnedFd, path: String) -> Self {
        Self { tree, target: Target { path, is_shared: true } }
    }

    /// An empty tmpfs for this jail alone, in which only root can write.
    pub fn scratch(path: String) -> Result<Self> {
        let create = || {
            let system = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            for (key, value) in [("mode", "755"), ("size", "100%"), ("huge", "never")] {
                // A kernel without huge pages rejects the `huge` option.
                mount::fsconfig_set_string(&system, key, value)
                    .or_else(|error| if key == "huge" { Ok(()) } else { Err(error) })?;
            }
            mount::fsconfig_create(&system)?;
            mount::fsmount(system, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        };
        Ok(Self {
            tree: create().context("creating a tmpfs")?,
            target: Target { path, is_shared: false },
        })
    }

    /// Creates a file in a scratch mount, for the VMM to read.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.tree, name, flags, Mode::from_raw_mode(0o444))?.into())
    }
}
