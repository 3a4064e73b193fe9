//! Builds the root: an overlay of the shared erofs layers and this guest's own ext4 disk.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_protocol::{
    BLOCK_ROOT_PARAMETER, GATEWAY_IP, LAYER_COUNT_PARAMETER, MODULE_DIR, NET_SYSCTLS,
};
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit, chroot, getrlimit, setrlimit};

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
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
    load_modules()?;

    let layer_count: u8 = std::env::var(LAYER_COUNT_PARAMETER)
        .with_context(|| format!("reading the kernel parameter {LAYER_COUNT_PARAMETER}"))?
        .parse()?;
    let mut layers = Vec::new();
    // overlayfs lists the topmost layer first.
    for index in (0..layer_count).rev() {
        let target = format!("/layer{index}");
        let (device, options) = match std::env::var_os(BLOCK_ROOT_PARAMETER) {
            None => (format!("/dev/pmem{index}"), "dax=always"),
            Some(_) => (format!("/dev/vd{}", char::from(b'b' + index)), ""),
        };
        wait_for(&device)?;
        mount(&device, &target, "erofs", MountFlags::RDONLY, options)?;
        layers.push(target);
    }
    wait_for("/dev/vda")?;
    mount("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, "noinit_itable")?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    let barrier = File::options().write(true).create(true).truncate(false).open("/disk/barrier")?;
    let outside = Disk { barrier, upper: File::open("/disk/upper")? };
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
    configure().map(|()| outside)
}

fn load_modules() -> Result<()> {
    let mut modules =
        fs::read_dir(MODULE_DIR)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let file = File::open(&path)?;
        match rustix::system::finit_module(&file, c"", MODULE_INIT_COMPRESSED_FILE) {
            // A module for a CPU feature that this machine lacks; a generic one stands in.
            Ok(()) | Err(rustix::io::Errno::NODEV) => fs::remove_file(path)?,
            Err(error) => return Err(error).context(format!("loading {}", path.display())),
        }
    }
    Ok(())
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
    let inert = data | MountFlags::NOEXEC;
    let terminals = "gid=5,mode=620,ptmxmode=666";
    mount("proc", "/proc", "proc", inert, "")?;
    mount("sysfs", "/sys", "sysfs", inert, "")?;
    // Without favordynmods, each command waits out an RCU grace period to join its cgroup.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, "favordynmods")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, terminals)?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, "mode=1777,size=50%")?;
    // /run itself stays on the root, since images keep their servers' folders there.
    mount("tmpfs", "/run/lock", "tmpfs", inert, "mode=1777,size=5m")?;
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

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("creating {target}"))?;
    rustix::mount::mount(source, target, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("mounting {source} on {target}"))
}
