//! The supervisor's own root, in which CRIU runs too: a tmpfs, with CRIU's files as `/usr`.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use sandboxd_jail::{inside, root};

/// The slot's folders in cgroup v2, and in whichever hierarchy has the memory controller.
pub const CGROUP: &str = "/cgroup";
pub const MEMORY_CGROUP: &str = "/memory";

pub fn layer(height: usize) -> String {
    format!("/layer{height}")
}

/// The caller has a mount namespace of its own. `criu` is Debian's tree, or an empty folder.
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
    // CRIU tries out a terminal.
    mount::mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, None)?;
    ["/run", "/tmp"].into_iter().try_for_each(fs::create_dir)?;
    for name in ["bin", "lib", "lib64", "sbin"] {
        symlink(format!("usr/{name}"), format!("/{name}"))?;
    }
    Ok(())
}

/// Without what is mounted below it.
pub fn clone_mount(source: impl AsRef<Path>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    mount::open_tree(CWD, source.as_ref(), flags)
        .with_context(|| format!("mounting {}", source.as_ref().display()))
}

/// Makes a folder to mount on, if there is nothing.
pub fn attach(tree: impl AsFd, target: &str) -> Result<()> {
    let attach = || -> Result<()> {
        if !fs::exists(target)? {
            fs::create_dir_all(target)?;
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        mount::move_mount(tree, "", CWD, target, flags)?;
        // It may be a peer of the host's mount, which would get whatever is mounted over it here.
        Ok(mount::mount_change(target, MountPropagationFlags::PRIVATE)?)
    };
    attach().with_context(|| format!("mounting {target}"))
}
