//! Builds the root: an overlay of the shared erofs layers and this guest's own ext4 disk.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_protocol::{
    BLOCK_ROOT_PARAMETER, BUILD_PARAMETER, BUILDAH_PARAMETER, GATEWAY_IP, LAYER_COUNT_PARAMETER,
    NET_SYSCTLS, SYSTEMD_PARAMETER, layer_folder,
};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_change, mount_move,
    move_mount, open_tree,
};
use rustix::process::{Resource, Rlimit, chroot, getrlimit, setrlimit};

use super::disk_folders::DiskFolder;
use super::grow::grow_to_fill;
use super::{INERT, has_parameter, modules, mount, partitions};

const DATA: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const OPEN_FILES: u64 = 65_536;
const DEVICE_TIMEOUT: Duration = Duration::from_secs(60);

const SYSCTLS: &[(&str, &str)] = &[
    // An idle guest should touch no page: each one that it writes stops being shared.
    ("vm/compaction_proactiveness", "0"),
    ("vm/stat_interval", "60"),
    ("kernel/watchdog", "0"),
    ("kernel/hung_task_timeout_secs", "0"),
    // By default an eighth of the memory may wait in the CPUs' own lists of free pages, where it
    // neither counts as free nor goes back to the host.
    ("vm/percpu_pagelist_high_fraction", "256"),
    // The link to the host carries IPv4 alone. `::1` stays.
    ("net/ipv6/conf/eth0/disable_ipv6", "1"),
    // The defaults scale with memory, and are too small for a recursive watch on a project.
    ("fs/inotify/max_user_instances", "1024"),
    ("fs/inotify/max_user_watches", "131072"),
];

/// Open files on the disk that lie outside the root. No path reaches them once the root is mounted.
pub struct Disk {
    pub barrier: File,
    /// The overlay's upper folder.
    pub upper: File,
}

/// Does all that doesn't depend on the root's layers, so that a guest can be saved without them.
pub fn prepare() -> Result<(Disk, PendingRoot)> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")?;
    modules::load_from_initramfs()?;
    wait_for("/dev/vda")?;
    mount("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, "noinit_itable")?;
    warn(grow_to_fill("/dev/vda", "/disk"));
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    let barrier = File::options().write(true).create(true).truncate(false).open("/disk/barrier")?;
    let disk = Disk { barrier, upper: File::open("/disk/upper")? };
    let is_build = has_parameter(BUILD_PARAMETER);
    let disk_folders = if is_build { Vec::new() } else { DiskFolder::open_all("/disk")? };

    let devices: u8 = std::env::var(LAYER_COUNT_PARAMETER)
        .with_context(|| format!("reading the kernel parameter {LAYER_COUNT_PARAMETER}"))?
        .parse()?;
    (0..devices).try_for_each(|index| wait_for(&image_device(index)))?;
    mount_image(devices, &modules::folder())?;
    mount_kernel_file_systems()?;
    configure()?;
    modules::load_on_demand()?;
    Ok((disk, PendingRoot { devices, disk_folders }))
}

/// What is left to do once the layers are known.
pub struct PendingRoot {
    devices: u8,
    disk_folders: Vec<DiskFolder>,
}

impl PendingRoot {
    /// With no `partitions`, each layer is a device. Every thread gets the new root.
    pub fn enter(self, partitions: &[u64]) -> Result<()> {
        let devices = match partitions {
            [] => (0..self.devices).map(image_device).collect(),
            _ => partitions::add(&image_device(0), partitions)?,
        };
        let mut layers: Vec<_> = (0..devices.len()).map(layer_folder).collect();
        devices.iter().zip(&layers).try_for_each(|(device, folder)| mount_erofs(device, folder))?;
        let in_root = if has_parameter(BUILDAH_PARAMETER) { 1 } else { layers.len() };
        let of_images: Vec<_> = layers.drain(in_root..).map(|it| MovingMount::of(&it)).collect();
        // overlayfs lists the topmost layer first.
        layers.reverse();
        // Without redirect_dir, renaming a folder of the base fails with EXDEV.
        let options = format!(
            "lowerdir={},upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on",
            layers.join(":")
        );
        mount("overlay", "/next", "overlay", MountFlags::NOATIME, &options)?;

        let moved = ["/dev", "/proc", "/sys", &modules::folder()].map(MovingMount::of);
        std::env::set_current_dir("/next")?;
        mount_move(".", "/").context("moving the root")?;
        chroot(".")?;
        std::env::set_current_dir("/")?;
        let [dev, proc, sys, modules] = moved;
        [dev, proc, sys].into_iter().chain(of_images).try_for_each(|it| it?.attach())?;
        mount_run()?;
        write_etc()?;
        // Whatever has become of their mount points, the owner must still reach the files.
        warn(modules.and_then(MovingMount::attach));
        self.disk_folders.into_iter().map(DiskFolder::mount).for_each(warn);
        // Container engines and systemd count on this.
        Ok(mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
    }
}

/// A mount that goes to the same path in the new root.
struct MovingMount(String, OwnedFd);

impl MovingMount {
    fn of(path: &str) -> Result<Self> {
        Ok(Self(path.into(), open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLOEXEC)?))
    }

    fn attach(self) -> Result<()> {
        let Self(path, tree) = self;
        fs::create_dir_all(&path).with_context(|| format!("creating {path}"))?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(tree, "", CWD, &path, flags).with_context(|| format!("mounting {path}"))
    }
}

fn warn(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("{error:#}");
    }
}

fn image_device(index: u8) -> String {
    match has_parameter(BLOCK_ROOT_PARAMETER) {
        false => format!("/dev/pmem{index}"),
        true => format!("/dev/vd{}", char::from(b'b' + index)),
    }
}

/// Mounts the read-only device of this index.
pub fn mount_image(index: u8, target: &str) -> Result<()> {
    wait_for(&image_device(index))?;
    mount_erofs(&image_device(index), target)
}

fn mount_erofs(device: &str, target: &str) -> Result<()> {
    let options = if has_parameter(BLOCK_ROOT_PARAMETER) { "" } else { "dax=always" };
    mount(device, target, "erofs", MountFlags::RDONLY, options)
}

/// Drivers probe in the background, and a device has its name a moment before it can be opened.
fn wait_for(device: &str) -> Result<()> {
    let started = Instant::now();
    while File::open(device).is_err() {
        ensure!(started.elapsed() < DEVICE_TIMEOUT, "{device} did not appear");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn mount_kernel_file_systems() -> Result<()> {
    let terminals = "gid=5,mode=620,ptmxmode=666";
    mount("proc", "/proc", "proc", INERT, "")?;
    mount("sysfs", "/sys", "sysfs", INERT, "")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, terminals)?;
    mount("mqueue", "/dev/mqueue", "mqueue", INERT, "")?;
    mount("tmpfs", "/dev/shm", "tmpfs", DATA, "mode=1777,size=50%")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount_run() -> Result<()> {
    // Otherwise /run stays on the root, since images keep their servers' folders there.
    if has_parameter(SYSTEMD_PARAMETER) {
        mount("tmpfs", "/run", "tmpfs", DATA, "mode=755,size=20%")?;
    }
    mount("tmpfs", "/run/lock", "tmpfs", INERT, "mode=1777,size=5m")
}

fn configure() -> Result<()> {
    for (folder, settings) in [("/proc/sys", SYSCTLS), ("/proc/sys/net", &NET_SYSCTLS)] {
        for (name, value) in settings {
            fs::write(format!("{folder}/{name}"), value)
                .with_context(|| format!("setting {name}"))?;
        }
    }
    let open_files = Rlimit { current: Some(OPEN_FILES), maximum: Some(524_288) };
    Ok(setrlimit(Resource::Nofile, open_files)?)
}

/// Prepares a container, whose root the host has already mounted.
pub fn set_up_container() -> Result<()> {
    write_etc()?;
    fs::create_dir_all("/run/lock")?;
    fs::set_permissions("/run/lock", fs::Permissions::from_mode(0o1777))?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum.map(|most| most.min(OPEN_FILES));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

fn write_etc() -> Result<()> {
    rustix::process::umask(0o022.into());
    fs::create_dir_all("/etc")?;
    // In an image, these may be links to files that only the image's own init would create.
    for name in ["/etc/resolv.conf", "/etc/hostname", "/etc/machine-id"] {
        if fs::read_link(name).is_ok() {
            fs::remove_file(name)?;
        }
    }
    fs::write("/etc/resolv.conf", format!("nameserver {GATEWAY_IP}\n"))
        .context("writing /etc/resolv.conf")
}
