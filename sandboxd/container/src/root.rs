//! Prepares, in the supervisor's mount namespace, everything that a container sees of the host.
//!
//! The container's mount namespace is a copy of this one, owned by a less privileged user
//! namespace. The kernel therefore locks each restriction that is set here.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};

use anyhow::{Context, Result, ensure};
use guest_protocol::container::{AGENT, MEMORY_EVENTS, MEMORY_STAT, OWN_FOLDER};
use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, ResolveFlags, makedev, mknodat, openat2};
use rustix::mount::{self, MountFlags};
use rustix::process::Pid;
use sandboxd_jail::inside;
use sandboxd_jail::root::{INERT, restrict_mount};
use sandboxd_snapshot::files;

use crate::{cgroup, disk, supervisor_root};

/// Where the overlay that becomes the container's root is mounted.
pub const ROOT: &str = "/overlay";
/// The disk, with the container's users as its files' owners.
pub const MAPPED_DISK: &str = "/mapped";
pub const PAGES: &str = "/dev/.sandboxd/pages";
pub const SHM: &str = "/dev/shm";
pub const SHM_FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
pub const EMPTY_SHM: &str = "/given/shm";
/// The container's boot id. Programs take a changed boot id to mean that their processes are gone.
pub const BOOT_ID: &str = "/given/boot_id";
const DEV: &str = "/given/dev";
const SYS: &str = "/given/sys";
const CPUS: &str = "/sys/devices/system/cpu";
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

/// The mounts that come from outside the container, as pairs of the container's path and the
/// supervisor's. Checkpoints refer to them by the first path, so no entry may ever be removed.
pub fn external_mounts() -> Vec<(&'static str, String)> {
    let memory = |name| format!("{}/{name}", supervisor_root::MEMORY_CGROUP);
    let events = ["memory.events", "memory.oom_control"].map(memory);
    let is_hybrid = !fs::exists(&events[0]).unwrap_or_default();
    vec![
        ("/dev", DEV.into()),
        (AGENT, format!("{}/{}", inside::TEMPLATE, files::AGENT)),
        (PAGES, format!("{}/{}", inside::TEMPLATE, files::PAGES)),
        (MEMORY_STAT, memory("memory.stat")),
        (MEMORY_EVENTS, events[usize::from(is_hybrid)].clone()),
        ("/sys", SYS.into()),
        (CPUS, "/given/cpus".into()),
        ("/sys/fs/cgroup", cgroup::GUEST.into()),
        ("/proc/sys/kernel/random/boot_id", BOOT_ID.into()),
    ]
}

/// Builds the mounts that are the same for every template. Of the host's `/sys`, the container gets
/// only the CPUs, because the rest would reveal other sandboxes' disks.
pub fn prepare(first_id: u32) -> Result<()> {
    for folder in [DEV, SYS] {
        fs::create_dir_all(folder)?;
        mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=755")?;
    }
    let outside = |path: &str| format!("/given{path}");
    for folder in ["/dev/pts", SHM, OWN_FOLDER, PAGES, CPUS, "/sys/fs/cgroup", "/sys/empty"] {
        fs::create_dir_all(outside(folder))?;
    }
    for file in [AGENT, MEMORY_STAT, MEMORY_EVENTS] {
        File::create(outside(file))?;
    }
    // The shared pages may belong to a root process, so only root may read this folder.
    fs::set_permissions(outside(OWN_FOLDER), Permissions::from_mode(0o700))?;
    chown(outside(OWN_FOLDER), Some(first_id), Some(first_id))?;
    for (name, major, minor) in DEVICES {
        let path = format!("{DEV}/{name}");
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        chown(&path, Some(first_id), Some(first_id))?;
    }
    symlink("pts/ptmx", format!("{DEV}/ptmx"))?;
    symlink("/proc/self/fd", format!("{DEV}/fd"))?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("{DEV}/{name}"))?;
    }
    fs::write(BOOT_ID, fs::read("/proc/sys/kernel/random/uuid")?)?;
    fs::create_dir(EMPTY_SHM)?;
    let options = CString::new(format!("mode=1777,uid={first_id},gid={first_id}"))?;
    mount::mount("tmpfs", EMPTY_SHM, "tmpfs", SHM_FLAGS, options.as_c_str())?;
    supervisor_root::attach(supervisor_root::clone_mount(CPUS)?, "/given/cpus")?;
    restrict_mount(DEV, MountFlags::RDONLY | MountFlags::NOEXEC)?;
    for path in [SYS, "/given/cpus", supervisor_root::MEMORY_CGROUP] {
        restrict_mount(path, MountFlags::RDONLY | INERT)?;
    }
    Ok(fs::create_dir(ROOT)?)
}

/// The mount options for `/dev/shm`. As in a VM, it may use only half of the memory, because its
/// pages can't be reclaimed.
pub fn shm_limits(memory_bytes: u64) -> Result<CString> {
    Ok(CString::new(format!("size={},nr_inodes={}", memory_bytes / 2, memory_bytes / 8192))?)
}

/// Rejects an image in which a mount point is not a folder. Mounts are made by path, so a symlink
/// could redirect them and put the image's files in place of ours.
pub fn check_mount_points() -> Result<()> {
    for name in ["dev", "proc", "sys"] {
        match fs::symlink_metadata(format!("{ROOT}/{name}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => ensure!(found?.is_dir(), "the image's /{name} must be a folder, or absent"),
        }
    }
    Ok(())
}

/// Whether a paused container's `/dev/shm` is empty. The lookup can't leave the container's root.
pub fn has_empty_shm(agent: Pid) -> bool {
    let is_empty = || -> Result<bool> {
        let (root, flags) =
            (File::open(format!("/proc/{agent}/root"))?, OFlags::DIRECTORY | OFlags::CLOEXEC);
        let folder = openat2(
            root,
            SHM,
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS,
        )?;
        // Each folder has `.` and `..`.
        Ok(Dir::new(folder)?.nth(2).is_none())
    };
    is_empty().unwrap_or_default()
}

/// Makes a detached mount ID-mapped, so that its owners appear as the container's users. The ids on
/// disk stay as the image has them, so layers can be shared and a disk works in any slot.
pub fn map_owners(tree: &OwnedFd, users: &File) -> Result<()> {
    sandboxd_sys::fs::set_mount_idmap(tree, users).context("mapping owners, which needs Linux 5.19")
}

/// Mounts the overlay of the layers and the disk, which must already be attached.
pub fn mount_overlay(layers: usize, users: &File, first_id: u32) -> Result<()> {
    let mapped = supervisor_root::clone_mount(disk::MOUNTED)?;
    map_owners(&mapped, users)?;
    supervisor_root::attach(mapped, MAPPED_DISK)?;
    let lower: Vec<_> = (0..layers).rev().map(supervisor_root::layer).collect();
    // CRIU reopens a watched file by its handle, which needs the last two options.
    let options = CString::new(format!(
        "lowerdir={},upperdir={MAPPED_DISK}/upper,workdir={MAPPED_DISK}/work,redirect_dir=on,\
         xino=on,index=on,nfs_export=on",
        lower.join(":")
    ))?;
    // overlayfs creates its own files as the user who mounted it, and the host's root has no id on
    // the mapped disk.
    create_files_as(first_id)?;
    let flags = MountFlags::NODEV | MountFlags::NOATIME;
    mount::mount("overlay", ROOT, "overlay", flags, options.as_c_str())
        .context("mounting the overlay")?;
    create_files_as(0)
}

fn create_files_as(id: u32) -> Result<()> {
    let capabilities = rustix::thread::capabilities(None)?;
    sandboxd_sys::thread::set_filesystem_ids(id);
    Ok(rustix::thread::set_capabilities(None, capabilities)?)
}
