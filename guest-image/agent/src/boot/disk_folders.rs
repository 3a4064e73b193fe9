//! Folders that lie on the guest's disk itself, and not in the overlay. Linux can neither lay an
//! overlay's writable part on another overlay, as container engines do, nor swap to a file in one.

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

/// Each is below `/var/lib` in the root, and below `direct` on the disk.
const NAMES: [&str; 4] = ["containerd", "containers", "docker", "swap"];

pub struct DiskFolder {
    name: &'static str,
    tree: OwnedFd,
}

impl DiskFolder {
    /// Must be called while a path still leads to the disk.
    pub fn open_all(disk: &str) -> Result<Vec<Self>> {
        let open = |name| {
            let path = format!("{disk}/direct/{name}");
            fs::create_dir_all(&path)?;
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
            Ok(Self { name, tree: open_tree(CWD, path, flags)? })
        };
        NAMES.into_iter().map(open).collect()
    }

    /// Does nothing if that would hide files of the template's.
    pub fn mount(self) -> Result<()> {
        let target = format!("/var/lib/{}", self.name);
        fs::create_dir_all(&target).with_context(|| format!("creating {target}"))?;
        if fs::read_dir(&target)?.next().is_some() {
            return Ok(());
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(self.tree, "", CWD, &target, flags).with_context(|| format!("mounting {target}"))
    }
}
