//! The process that waits in a ready slot and then becomes its VMM.
//!
//! It starts as root, as the first process of a new PID namespace and inside the slot's network
//! namespace. Its standard input is a channel to the daemon. All that is slow happens before it
//! reports that it is ready, and no guest exists until it has given up root.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use landlock::AccessFs;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::UnshareFlags;
use sandboxd_net::channel;
use serde::{Deserialize, Serialize};

use crate::mount::Target;
use crate::{confine, seccomp};

/// The hidden subcommand that must call [`run_jailer`].
pub const JAILER_COMMAND: &str = "jailer";

/// The jail as a VMM sees it. The rest of its root holds only its own program and libraries.
pub mod inside {
    /// The template's folder, read-only.
    pub const TEMPLATE: &str = "/template";
    /// The slot's own files.
    pub const VM: &str = "/vm";
    pub const DEV: &str = "/dev";
    /// A small tmpfs, for the VMM to write its state to.
    pub const SAVING: &str = "/dev/saving";
    pub const LIBRARIES: &str = "/lib";
    pub const TAP_FD: i32 = 3;
    /// A listening socket, for the VMM's API.
    pub const CONTROL_FD: i32 = 4;
}

const MAX_OPEN_FILES: u64 = 1024;

/// The daemon's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub uid: u32,
    pub cgroups: Vec<PathBuf>,
    pub root: PathBuf,
    pub folder: PathBuf,
    pub kvm: bool,
}

/// Its second, which comes with a detached mount for each target.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Go {
    pub program: String,
    pub arguments: Vec<String>,
    pub targets: Vec<Target>,
    pub max_file_bytes: u64,
    pub huge_pages: bool,
}

pub fn run_jailer() -> Result<Infallible> {
    confine::close_from(inside::CONTROL_FD.cast_unsigned() + 1).context("closing descriptors")?;
    let daemon = std::io::stdin();
    let (setup, _): (Setup, _) = channel::receive(&daemon)?;

    for cgroup in &setup.cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("joining {}", cgroup.display()))?;
    }
    rustix::process::setsid()?;
    unshare().context("creating namespaces")?;
    rustix::system::sethostname(b"jail")?;
    enter_root(&setup).context("building the root")?;
    for (resource, most) in
        [(Resource::Core, 0), (Resource::Nofile, MAX_OPEN_FILES), (Resource::Msgqueue, 0)]
    {
        limit(resource, most)?;
    }
    confine::clear_bounding_set().context("dropping capabilities")?;
    let filter = seccomp::for_vmm()?;

    channel::send(&daemon, &(), &[])?;
    let (go, mounts): (Go, _) = channel::receive(&daemon)?;

    anyhow::ensure!(mounts.len() == go.targets.len(), "a mount did not come");
    for (tree, target) in mounts.iter().zip(&go.targets) {
        attach(tree, target).with_context(|| format!("mounting {}", target.path))?;
    }
    limit(Resource::Fsize, go.max_file_bytes)?;
    rustix::thread::disable_transparent_huge_pages(!go.huge_pages)?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    confine::become_user(setup.uid).with_context(|| format!("switching to uid {}", setup.uid))?;
    confine::restrict_files(&[
        ("/", AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::Execute),
        (inside::DEV, AccessFs::WriteFile | AccessFs::IoctlDev),
        (inside::SAVING, AccessFs::Truncate | AccessFs::MakeReg),
        (inside::VM, AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg),
    ])?;
    seccompiler::apply_filter(&filter).context("applying seccomp")?;

    let mut vmm = Command::new(&go.program);
    vmm.args(&go.arguments).env_clear().env("LD_LIBRARY_PATH", inside::LIBRARIES);
    Err(vmm.exec()).with_context(|| format!("starting {}", go.program))
}

#[expect(unsafe_code, reason = "unshare is unsafe for some of its flags")]
fn unshare() -> rustix::io::Result<()> {
    let namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWCGROUP;
    // SAFETY: only unsharing the descriptor table can break Rust's assumptions.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }
}

fn enter_root(setup: &Setup) -> Result<()> {
    let at = |path: &str| setup.root.join(path.trim_start_matches('/'));
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    bind(&setup.root, &setup.root, MountFlags::RDONLY | MountFlags::NODEV)?;
    bind(&setup.folder, &at(inside::VM), MountFlags::NODEV | MountFlags::NOEXEC)?;

    let dev = at(inside::DEV);
    mount::mount("tmpfs", &dev, "tmpfs", MountFlags::empty(), c"mode=755,size=4k,nr_inodes=8")?;
    for name in ["null", "urandom"].into_iter().chain(setup.kvm.then_some("kvm")) {
        let host = rustix::fs::stat(format!("/dev/{name}"))
            .with_context(|| format!("finding /dev/{name}"))?;
        mknodat(
            CWD,
            dev.join(name),
            FileType::CharacterDevice,
            Mode::RUSR | Mode::WUSR,
            host.st_rdev,
        )?;
        chown(dev.join(name), Some(setup.uid), Some(setup.uid))?;
    }
    let (saving, inert) =
        (at(inside::SAVING), MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
    fs::create_dir(&saving)?;
    mount::mount("tmpfs", &saving, "tmpfs", inert, c"mode=700,size=32m,nr_inodes=8")?;
    chown(&saving, Some(setup.uid), Some(setup.uid))?;
    restrict_mount(&dev, MountFlags::RDONLY | MountFlags::NOEXEC)?;

    // With both arguments equal, the old root ends up on top of the new one, and can be detached.
    std::env::set_current_dir(&setup.root)?;
    rustix::process::pivot_root(".", ".").context("pivot_root")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir("/")?)
}

fn attach(tree: &OwnedFd, Target { path, is_shared }: &Target) -> rustix::io::Result<()> {
    mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    // It is a peer of the host's mount, where whatever is mounted over it here would appear too.
    mount::mount_change(path, MountPropagationFlags::PRIVATE)?;
    let access = if *is_shared { MountFlags::RDONLY } else { MountFlags::empty() };
    restrict_mount(path, access | MountFlags::NODEV | MountFlags::NOEXEC)
}

fn bind(source: &Path, target: &Path, flags: MountFlags) -> Result<()> {
    mount::mount_bind(source, target)
        .and_then(|()| restrict_mount(target, flags))
        .with_context(|| format!("mounting {}", source.display()))
}

fn restrict_mount(path: impl AsRef<Path>, flags: MountFlags) -> rustix::io::Result<()> {
    mount::mount_remount(path.as_ref(), flags | MountFlags::BIND | MountFlags::NOSUID, "")
}

fn limit(resource: Resource, most: u64) -> Result<()> {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })
        .with_context(|| format!("limiting {resource:?} to {most}"))
}
