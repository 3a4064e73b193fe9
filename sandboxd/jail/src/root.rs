//! The steps by which a process gets namespaces and a root of its own.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

pub const DEV: &str = "/dev";
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Joins `cgroups`, and creates new mount, IPC, UTS and cgroup namespaces. The process has had its
/// own PID and network namespaces since it was spawned.
pub fn enter_namespaces(cgroups: &[PathBuf]) -> Result<()> {
    for cgroup in cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("joining {}", cgroup.display()))?;
    }
    rustix::process::setsid()?;
    let namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
    sandboxd_sys::thread::unshare(namespaces).context("creating namespaces")?;
    Ok(rustix::system::sethostname(b"jail")?)
}

/// Translates a path inside the jail to where it is before [`pivot`].
pub fn at(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

/// Makes `root` a read-only mount, and stops mounts from propagating to the host.
pub fn begin(root: &Path) -> Result<()> {
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    bind(root, root, MountFlags::RDONLY | MountFlags::NODEV)
}

/// Mounts a tmpfs at [`DEV`] with the named devices of the host. The mount is left writable.
pub fn add_devices(root: &Path, names: &[&str], uid: u32) -> Result<()> {
    let dev = at(root, DEV);
    mount::mount("tmpfs", &dev, "tmpfs", MountFlags::empty(), c"mode=755,size=4k,nr_inodes=8")?;
    for name in names {
        let host = rustix::fs::stat(format!("/dev/{name}"))
            .with_context(|| format!("finding /dev/{name}"))?;
        mknodat(
            CWD,
            dev.join(name),
            FileType::CharacterDevice,
            Mode::RUSR | Mode::WUSR,
            host.st_rdev,
        )?;
        chown(dev.join(name), Some(uid), Some(uid))?;
    }
    Ok(())
}

pub fn pivot(root: &Path) -> Result<()> {
    // With both arguments equal, the old root ends up on top of the new one, and can be detached.
    std::env::set_current_dir(root)?;
    rustix::process::pivot_root(".", ".").context("pivot_root")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir("/")?)
}

pub fn bind(source: &Path, target: &Path, flags: MountFlags) -> Result<()> {
    mount::mount_bind(source, target)
        .and_then(|()| restrict_mount(target, flags))
        .with_context(|| format!("mounting {}", source.display()))
}

pub fn restrict_mount(path: impl AsRef<Path>, flags: MountFlags) -> rustix::io::Result<()> {
    mount::mount_remount(path.as_ref(), flags | MountFlags::BIND | MountFlags::NOSUID, "")
}
