//! The process that waits in a ready slot and then becomes its VMM.
//!
//! The jailer starts as root, as the first process of a new PID namespace and inside the slot's
//! network namespace. Its standard input is a channel to the daemon. It does all slow work before
//! it reports that it is ready, and drops root before any guest exists.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use landlock::AccessFs;
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags};
use rustix::process::Resource;
use sandboxd_net::channel;
use serde::{Deserialize, Serialize};

use crate::confine::{self, limit};
use crate::mount::Target;
use crate::root::{self, restrict_mount};
use crate::supervisor::Containers;
use crate::{refusals, seccomp};

/// The hidden subcommand that must call [`run_jailer`].
pub const JAILER_COMMAND: &str = "jailer";

/// Paths and descriptors as a VMM sees them inside its jail. The rest of the jail's root holds only
/// the VMM's program and libraries.
pub mod inside {
    /// The template's folder, read-only.
    pub const TEMPLATE: &str = "/template";
    /// The slot's own files.
    pub const VM: &str = "/vm";
    pub const DEV: &str = crate::root::DEV;
    /// A small tmpfs, for the VMM to write its state to.
    pub const SAVING: &str = "/dev/saving";
    pub const LIBRARIES: &str = "/lib";
    pub const TAP_FD: i32 = 3;
    /// A listening socket, for the VMM's API.
    pub const CONTROL_FD: i32 = 4;
}

const MAX_OPEN_FILES: u64 = 1024;

/// The daemon's first message to a jailer or a supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub uid: u32,
    pub cgroups: Vec<PathBuf>,
    pub root: PathBuf,
    pub folder: PathBuf,
    pub devices: Vec<String>,
    pub containers: Option<Containers>,
}

/// The daemon's second message to a jailer, which says what to run. It carries one detached mount
/// for each target.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ExecRequest {
    pub program: String,
    pub arguments: Vec<String>,
    pub targets: Vec<Target>,
    pub max_file_bytes: u64,
    pub huge_pages: bool,
    pub ignores_large_holes: bool,
    /// If true, the jailer replies with a seccomp listener that reports each refused system call.
    pub reports_refusals: bool,
}

pub fn run_jailer() -> Result<Infallible> {
    confine::close_from(inside::CONTROL_FD.cast_unsigned() + 1).context("closing descriptors")?;
    let daemon = std::io::stdin();
    let (setup, _): (Setup, _) = channel::receive(&daemon)?;

    // If memory does run out, the kernel must take a VMM, whose files are kept, and not the daemon.
    fs::write("/proc/self/oom_score_adj", "1000").context("setting oom_score_adj")?;
    root::enter_namespaces(&setup.cgroups)?;
    enter_root(&setup).context("building the root")?;
    for (resource, max) in
        [(Resource::Core, 0), (Resource::Nofile, MAX_OPEN_FILES), (Resource::Msgqueue, 0)]
    {
        limit(resource, max)?;
    }
    confine::clear_bounding_set().context("dropping capabilities")?;
    let filter = seccomp::for_vmm()?;

    channel::send(&daemon, &(), &[])?;
    let (request, mounts): (ExecRequest, _) = channel::receive(&daemon)?;

    anyhow::ensure!(mounts.len() == request.targets.len(), "a mount is missing from the request");
    for (tree, target) in mounts.iter().zip(&request.targets) {
        attach(tree, target).with_context(|| format!("mounting {}", target.path))?;
    }
    limit(Resource::Fsize, request.max_file_bytes)?;
    rustix::thread::disable_transparent_huge_pages(!request.huge_pages)?;
    let daemon = daemon.as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    confine::become_user(setup.uid).with_context(|| format!("switching to uid {}", setup.uid))?;
    confine::restrict_files(&[
        ("/", AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::Execute),
        (inside::DEV, AccessFs::WriteFile | AccessFs::IoctlDev),
        (inside::SAVING, AccessFs::Truncate | AccessFs::MakeReg),
        (inside::VM, AccessFs::WriteFile | AccessFs::Truncate | AccessFs::MakeReg),
    ])?;
    if request.ignores_large_holes {
        seccompiler::apply_filter(&seccomp::ignoring_large_holes()?).context("applying seccomp")?;
    }
    if request.reports_refusals {
        let listener = refusals::apply_with_listener(filter).context("applying seccomp")?;
        channel::send(&daemon, &(), &[listener.as_fd()])?;
    } else {
        seccompiler::apply_filter(&filter).context("applying seccomp")?;
    }

    let mut vmm = Command::new(&request.program);
    vmm.args(&request.arguments).env_clear().env("LD_LIBRARY_PATH", inside::LIBRARIES);
    Err(vmm.exec()).with_context(|| format!("starting {}", request.program))
}

fn enter_root(setup: &Setup) -> Result<()> {
    let at = |path| root::at(&setup.root, path);
    root::begin(&setup.root)?;
    root::bind(&setup.folder, &at(inside::VM), MountFlags::NODEV | MountFlags::NOEXEC)?;

    let devices: Vec<_> =
        ["null", "urandom"].into_iter().chain(setup.devices.iter().map(String::as_str)).collect();
    root::add_devices(&setup.root, &devices, setup.uid)?;
    let saving = at(inside::SAVING);
    fs::create_dir(&saving)?;
    mount::mount("tmpfs", &saving, "tmpfs", root::INERT, c"mode=700,size=32m,nr_inodes=8")?;
    chown(&saving, Some(setup.uid), Some(setup.uid))?;
    restrict_mount(at(inside::DEV), MountFlags::RDONLY | MountFlags::NOEXEC)?;
    root::pivot(&setup.root)
}

fn attach(tree: &OwnedFd, Target { path, is_shared }: &Target) -> rustix::io::Result<()> {
    mount::move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    // The clone is a peer of the host's mount. Unless it is made private, anything mounted over it
    // here would appear on the host too.
    mount::mount_change(path, MountPropagationFlags::PRIVATE)?;
    let access = if *is_shared { MountFlags::RDONLY } else { MountFlags::empty() };
    restrict_mount(path, access | MountFlags::NODEV | MountFlags::NOEXEC)
}
