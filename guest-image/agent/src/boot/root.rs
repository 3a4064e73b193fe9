//! Builds the root: an overlay of the shared erofs layers and this guest's own ext4 disk.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_protocol::{
    BLOCK_ROOT_PARAMETER, BUILD_PARAMETER, GATEWAY_IP, LAYER_COUNT_PARAMETER, NET_SYSCTLS,
    SYSTEMD_PARAMETER,
};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change, mount_move};
use rustix::process::{Resource, Rlimit, chroot, getrlimit, setrlimit};

use super::disk_folders::DiskFolder;
use super::grow::grow_to_fill;
use super::{INERT, has_parameter, modules, mount};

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

pub fn mount_root() -> Result<Disk> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")?;
    modules::load_from_initramfs()?;

    let layer_count: u8 = std::env::var(LAYER_COUNT_PARAMETER)
        .with_context(|| format!("reading the kernel parameter {LAYER_COUNT_PARAMETER}"))?
        .parse()?;
    let mut layers = Vec::new();
    // overlayfs lists the topmost layer first.
    for index in (0..layer_count).rev() {
        let target = format!("/layer{index}");
        mount_image(index, &target)?;
        layers.push(target);
    }
    wait_for("/dev/vda")?;
    mount("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, "noinit_itable")?;
    if let Err(error) = grow_to_fill("/dev/vda", "/disk") {
        eprintln!("{error:#}");
    }
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    let barrier = File::options().write(true).create(true).truncate(false).open("/disk/barrier")?;
    let outside = Disk { barrier, upper: File::open("/disk/upper")? };
    let is_build = has_parameter(BUILD_PARAMETER);
    let disk_folders = if is_build { Vec::new() } else { DiskFolder::open_all("/disk")? };
    // Without redirect_dir, renaming a folder of the base fails with EXDEV.
    let options = format!(
        "lowerdir={},upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on",
        layers.join(":")
    );
    mount("overlay", "/next", "overlay", MountFlags::NOATIME, &options)?;

    fs::create_dir_all("/next/dev")?;
    mount_move("/dev", "/next/dev").context("moving /dev")?;
    std::env::set_current_dir("/next")?;
    mount_move(".", "/").context("moving the root")?;
    chroot(".")?;
    std::env::set_current_dir("/")?;

    mount_kernel_file_systems()?;
    configure()?;
    let modules = mount_image(layer_count, &modules::folder());
    let extras = disk_folders.into_iter().map(DiskFolder::mount);
    for result in extras.chain([modules.and_then(|()| modules::load_on_demand())]) {
        // Whatever has become of their mount points, the owner must still reach the files.
        if let Err(error) = result {
            eprintln!("{error:#}");
        }
    }
    // Container engines and systemd count on this.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    Ok(outside)
}

/// Mounts the read-only device of this index.
pub fn mount_image(index: u8, target: &str) -> Result<()> {
    let (device, options) = match has_parameter(BLOCK_ROOT_PARAMETER) {
        false => (format!("/dev/pmem{index}"), "dax=always"),
        true => (format!("/dev/vd{}", char::from(b'b' + index)), ""),
    };
    wait_for(&device)?;
    mount(&device, target, "erofs", MountFlags::RDONLY, options)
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
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let terminals = "gid=5,mode=620,ptmxmode=666";
    mount("proc", "/proc", "proc", INERT, "")?;
    mount("sysfs", "/sys", "sysfs", INERT, "")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, terminals)?;
    mount("mqueue", "/dev/mqueue", "mqueue", INERT, "")?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, "mode=1777,size=50%")?;
    // Otherwise /run stays on the root, since images keep their servers' folders there.
    if has_parameter(SYSTEMD_PARAMETER) {
        mount("tmpfs", "/run", "tmpfs", data, "mode=755,size=20%")?;
    }
    mount("tmpfs", "/run/lock", "tmpfs", INERT, "mode=1777,size=5m")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn configure() -> Result<()> {
    for (folder, settings) in [("/proc/sys", SYSCTLS), ("/proc/sys/net", &NET_SYSCTLS)] {
        for (name, value) in settings {
            fs::write(format!("{folder}/{name}"), value)
                .with_context(|| format!("setting {name}"))?;
        }
    }
    write_etc()?;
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
