//! Jails for browsers. Unlike a slot, a browser jail is built on demand and never reused, and its
//! first process may start others. It has its own uid and cgroup, a read-only root, and loopback as
//! its only network.
//!
//! The jail has no seccomp filter, because Chromium builds its own sandbox from namespaces and
//! filters its renderers itself.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::mount::{self, MountFlags};
use rustix::process::{DumpableBehavior, Resource};
use sandboxd_net::Namespace;
use sandboxd_net::channel::{self, Channel};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, Limits, parent_cgroup};
use crate::handle::{Handles, JailHandle};
use crate::process::{Process, spawn_as_init};
use crate::{apparmor, confine, root};

pub const TMP: &str = "/tmp";
/// Holds uploads and downloads in transit. The folder can't be listed, so only a process that knows
/// a file's name can open it.
pub const FILES: &str = "/files";
const PROC: &str = "/proc";
/// The folders that must exist in a browser jail's root.
pub const MOUNT_POINTS: [&str; 4] = [root::DEV, FILES, PROC, TMP];

const PREFIX: &str = "browser-";
const UID_IN_VM: u32 = 9222;

/// The daemon's first message to the jailed process.
#[derive(Debug, Serialize, Deserialize)]
struct Setup {
    uid: u32,
    cgroups: Vec<PathBuf>,
    root: PathBuf,
    memory_bytes: u64,
    needs_profile: bool,
}

#[derive(Debug)]
pub struct BrowserJails {
    cgroup: Cgroup,
    first_uid: u32,
    numbers: Arc<Mutex<BTreeSet<u32>>>,
}

#[derive(Debug)]
pub struct BrowserJail {
    number: u32,
    numbers: Arc<Mutex<BTreeSet<u32>>>,
    cgroup: Cgroup,
    process: Arc<Process>,
    handles: Handles,
}

impl BrowserJails {
    /// Removes the browser jails that an earlier daemon left.
    ///
    /// Browser cgroups share a parent with the cgroups of the slots in `slots`. That slot pool must
    /// therefore be opened before any browser starts, and closed after the last one has gone.
    pub async fn open(slots: &Path, first_uid: u32) -> Result<Self> {
        let cgroup = parent_cgroup(slots)?;
        let entries =
            cgroup.folders().iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        for name in names.filter(|name| name.starts_with(PREFIX)).collect::<BTreeSet<_>>() {
            cgroup.child(&name).destroy().await.with_context(|| format!("removing {name}"))?;
        }
        Ok(Self { cgroup, first_uid, numbers: Arc::default() })
    }

    /// Runs `command` in a new jail. The command must call [`enter`] first; the returned channel is
    /// connected to the socket that `enter` returns.
    pub async fn start(
        &self,
        command: Command,
        root: PathBuf,
        limits: Limits,
    ) -> Result<(BrowserJail, Channel)> {
        let number = {
            let mut numbers = self.numbers.lock();
            (0..)
                .find(|&number| numbers.insert(number))
                .expect("there are fewer browsers than numbers")
        };
        let cgroup = self.cgroup.child(&format!("{PREFIX}{number}"));
        let start = async {
            let needs_profile = apparmor::restricts_user_namespaces();
            if needs_profile {
                tokio::task::spawn_blocking(apparmor::load_browser_profile).await??;
            }
            cgroup.create()?;
            cgroup.limit(limits)?;
            let (uid, cgroups) = (self.first_uid + number, cgroup.folders().to_vec());
            let memory_bytes = limits.memory_bytes;
            let setup = Setup { uid, cgroups, root, memory_bytes, needs_profile };
            let (pid, channel) = spawn(command, &setup).await?;
            anyhow::Ok((Process::open(pid)?, channel))
        };
        match start.await {
            Ok((process, channel)) => Ok((
                BrowserJail {
                    number,
                    numbers: self.numbers.clone(),
                    cgroup,
                    process: process.into(),
                    handles: Handles::default(),
                },
                channel,
            )),
            Err(error) => {
                release(&cgroup, number, &self.numbers).await;
                Err(error.context("building a browser's jail"))
            }
        }
    }
}

/// Like [`BrowserJails::start`], inside a VM that runs nothing else. The VM sets the limits.
pub async fn start_in_vm(command: Command, root: PathBuf, memory_bytes: u64) -> Result<Channel> {
    let setup =
        Setup { uid: UID_IN_VM, cgroups: Vec::new(), root, memory_bytes, needs_profile: false };
    Ok(spawn(command, &setup).await?.1)
}

async fn spawn(mut command: Command, setup: &Setup) -> Result<(u32, Channel)> {
    let (ours, theirs) = channel::pair()?;
    channel::send(&ours, setup, &[])?;
    command.stdin(theirs).stdout(Stdio::null());
    let pid = spawn_as_init(command, Namespace::closed().await?.into()).await?;
    Ok((pid, Channel::new(ours)?))
}

impl BrowserJail {
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// The browser's memory use, without the page cache, which the kernel can reclaim.
    pub fn memory_bytes(&self) -> u64 {
        self.cgroup.memory_stat().held_bytes()
    }

    /// Gives the browser as much CPU on a busy host as `count` sandboxes get together.
    pub fn set_cpu_weight(&self, count: u32) -> Result<()> {
        self.handles.set_sandboxes(&self.cgroup, count)
    }

    pub fn handle(&self) -> JailHandle {
        self.handles.handle(&self.cgroup, &self.process)
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub async fn remove(&self) {
        self.process.kill_and_wait().await;
        match self.handles.reset(&self.cgroup).await {
            Ok(()) => release(&self.cgroup, self.number, &self.numbers).await,
            Err(error) => tracing::error!(browser = self.number, "its jail stays: {error:#}"),
        }
    }
}

/// Destroys a jail's cgroup and frees its number. If that fails, the number stays reserved so that
/// no other jail gets the same uid.
async fn release(cgroup: &Cgroup, number: u32, numbers: &Mutex<BTreeSet<u32>>) {
    match cgroup.destroy().await {
        Ok(()) => drop(numbers.lock().remove(&number)),
        Err(error) => tracing::error!(browser = number, "its jail can't be removed: {error:#}"),
    }
}

/// Builds the jail around this process, which must have one thread, and drops root. Returns the
/// socket that leads to the daemon.
pub fn enter() -> Result<OwnedFd> {
    confine::close_from(3).context("closing descriptors")?;
    let daemon = std::io::stdin().as_fd().try_clone_to_owned()?;
    let (setup, _): (Setup, _) = channel::receive(&daemon)?;
    let (uid, at) = (setup.uid, |path| root::at(&setup.root, path));

    if setup.needs_profile {
        apparmor::enter_browser_profile()?;
    }
    root::enter_namespaces(&setup.cgroups)?;
    root::begin(&setup.root)?;
    root::add_devices(&setup.root, &["null", "zero", "random", "urandom"], uid)?;
    root::restrict_mount(at(root::DEV), MountFlags::RDONLY | MountFlags::NOEXEC)?;
    mount::mount("proc", at(PROC), "proc", root::INERT, None).context("mounting /proc")?;
    for (path, mode) in [(TMP, "700"), (FILES, "300")] {
        let options = format!("mode={mode},uid={uid},gid={uid},size={}", setup.memory_bytes / 2);
        mount::mount(
            "tmpfs",
            at(path),
            "tmpfs",
            root::INERT,
            std::ffi::CString::new(options)?.as_c_str(),
        )?;
    }
    root::pivot(&setup.root)?;

    rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
    confine::limit(Resource::Core, 0)?;
    confine::clear_bounding_set().context("dropping capabilities")?;
    confine::become_user(uid).with_context(|| format!("switching to uid {uid}"))?;
    // Chromium runs with the same uid, and must not read this process's memory or take its
    // descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(daemon)
}
