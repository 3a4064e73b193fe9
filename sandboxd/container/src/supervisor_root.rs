//! The supervisor's own root, in which CRIU runs too: a tmpfs, with CRIU's files as `/usr`.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use sandboxd_jail::{inside, root};

/// Where the slot's cgroup v2 folder is mounted.
pub const CGROUP: &str = "/cgroup";
/// Where the slot's folder in the hierarchy with the memory controller is mounted.
pub const MEMORY_CGROUP: &str = "/memory";

pub fn layer(height: usize) -> String {
    format!("/layer{height}")
}

/// Builds this root and pivots into it. The caller must have its own mount namespace. `criu` is the
/// unpacked Debian tree with CRIU, or an empty folder.
pub fn enter(criu: &Path, mut binds: Vec<(PathBuf, &str)>) -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    binds.push(("/dev".into(), inside::DEV));
    binds.extend(Some((criu.join("usr"), "/usr")).filter(|(usr, _)| usr.exists()));
    let trees = binds.iter().map(|(source, target)| Ok((clone_mount(source)?, *target)));
    let trees = trees.collect::<Result<Vec<_>>>()?;

    mount::mount("tmpfs", criu, "tmpfs", MountFlags::NODEV, c"mode=755")?;
    for kind in ["proc", "sysfs"] {
        let target = criu.join(kind.trim_end_matches("fs"));
        fs::create_dir(&target)?;
        mount::mount(kind, &target, kind, root::INERT, None)?;
    }
    root::pivot(criu)?;
    for (tree, target) in trees {
        attach(tree, target)?;
    }
    // CRIU opens a terminal when it probes the kernel.
    mount::mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, None)?;
    ["/run", "/tmp"].into_iter().try_for_each(fs::create_dir)?;
    for name in ["bin", "lib", "lib64", "sbin"] {
        symlink(format!("usr/{name}"), format!("/{name}"))?;
    }
    Ok(())
}

/// Makes a detached copy of the mount at `source`, without its submounts.
pub fn clone_mount(source: impl AsRef<Path>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    mount::open_tree(CWD, source.as_ref(), flags)
        .with_context(|| format!("mounting {}", source.as_ref().display()))
}

/// Attaches a detached mount at `target`, and creates a folder there if nothing exists.
pub fn attach(tree: impl AsFd, target: &str) -> Result<()> {
    let attach = || -> Result<()> {
        if !fs::exists(target)? {
            fs::create_dir_all(target)?;
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        mount::move_mount(tree, "", CWD, target, flags)?;
        // The mount may be a peer of the host's. Unless it is made private, anything mounted over
        // it here would appear on the host too.
        Ok(mount::mount_change(target, MountPropagationFlags::PRIVATE)?)
    };
    attach().with_context(|| format!("mounting {target}"))
}
