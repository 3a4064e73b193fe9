//! One use of a slot, from the waiting jailer to the running VMM.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use command_fds::{CommandFdExt, FdMapping};
use sandboxd_net::Namespace;
use sandboxd_net::channel::{self, Channel};
use serde::Serialize;
use tokio::sync::mpsc::UnboundedSender;

use crate::cgroup::Limits;
use crate::config::Config;
use crate::handle::JailHandle;
use crate::jailer::{ExecRequest, JAILER_COMMAND, Setup, inside};
use crate::job::Job;
use crate::log::Log;
use crate::meter::Meter;
use crate::mount::Mount;
use crate::process::{EXIT_TIMEOUT, Process, spawn_as_init};
use crate::slot::{Lease, Slot, SlotResources};
use crate::supervisor::{SUPERVISOR_COMMAND, SUPERVISOR_NAME, StartRequest};
use crate::{Refusals, StoppedSlot};

/// What to run in a slot.
#[derive(Debug)]
pub struct Launch<'a> {
    /// A path inside the jail.
    pub program: &'a str,
    pub arguments: Vec<String>,
    /// Attached in this order, so the mount for [`inside::TEMPLATE`] must come first.
    pub mounts: Vec<Mount>,
    pub limits: Limits,
    pub max_file_bytes: u64,
    /// Whether the VMM may use transparent huge pages.
    pub huge_pages: bool,
    /// Whether punching a hole of 2 MiB or more does nothing and succeeds.
    pub ignores_large_holes: bool,
}

/// What a guest has done since it started, as the host sees it.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    pub cpu: Duration,
    pub packets: u64,
    /// Whether the guest has an open TCP connection, inbound or outbound.
    pub connections: usize,
}

/// A clean slot whose jailer is waiting.
#[derive(Debug)]
pub struct ReadySlot {
    jailed: Jailed,
    jailer: Channel,
    refusals: Option<Refusals>,
}

/// A process in a slot. Dropping this kills it and sends the slot to be cleaned.
#[derive(Debug)]
pub struct Jailed {
    slot: Slot,
    lease: Lease,
    process: Arc<Process>,
    console: Log,
    errors: Log,
    oom_kills_before: u64,
    cleaner: Option<UnboundedSender<Job>>,
}

impl ReadySlot {
    /// Starts a jailer in the clean `slot`, and waits until it is ready. On failure, the caller
    /// must remove the slot.
    pub(crate) async fn start_jailer(
        slot: Slot,
        config: &Config,
        cleaner: UnboundedSender<Job>,
    ) -> Result<Self> {
        let resources = &slot.resources;
        let own = resources.clone();
        let lease = tokio::task::spawn_blocking(move || own.new_lease()).await??;
        let control = resources
            .with_control_path(|path| UnixListener::bind(path))
            .context("creating the control socket")?;
        let pass = |parent_fd: OwnedFd, child_fd| FdMapping { parent_fd, child_fd };
        let (mut passed, mut role) =
            (vec![pass(control.into(), inside::CONTROL_FD)], SUPERVISOR_COMMAND);
        if config.containers.is_none() {
            passed.push(pass(slot.namespace.create_tap().await?, inside::TAP_FD));
            role = JAILER_COMMAND;
        }
        let (console, errors) = (Log::new("console")?, Log::new("errors")?);
        let (ours, theirs) = channel::pair()?;
        let setup = Setup {
            uid: resources.uid,
            cgroups: resources.cgroup.folders().to_vec(),
            root: config.root.clone(),
            folder: resources.vm_folder(),
            devices: config.devices.clone(),
            containers: config
                .containers
                .as_ref()
                .map(|it| it.for_slot(resources.index))
                .transpose()?,
        };
        channel::send(&ours, &setup, &[])?;
        let jailer = Channel::new(ours)?;

        // This path still works after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sandboxd").arg(role).env_clear();
        command.stdin(theirs).stdout(console.writer()?).stderr(errors.writer()?);
        command.fd_mappings(passed)?;
        let pid =
            spawn_as_init(command, slot.namespace.clone()).await.context("starting the jailer")?;

        let process = Process::open(pid)?;
        if jailer.receive::<()>().await.is_err() {
            process.kill_and_wait().await;
            return Err(anyhow!(errors.summary()).context("the jailer failed"));
        }
        let jailed = Jailed::new(slot, lease, process, [console, errors], cleaner);
        Ok(Self { jailed, jailer, refusals: config.refusals.clone() })
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.jailed.process.exit_reason().is_none()
    }

    /// The host's path for [`inside::VM`]. The VMM can't create, rename or remove anything there.
    pub fn folder(&self) -> PathBuf {
        self.jailed.folder()
    }

    /// Creates an empty file in [`Self::folder`], for the VMM to read and write.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let path = self.folder().join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("creating {}", path.display()))?;
        self.chown_to_vmm(name).map(|()| file)
    }

    /// Makes the VMM's user the owner of an entry in [`Self::folder`].
    pub fn chown_to_vmm(&self, name: &str) -> Result<()> {
        let (path, id) = (self.folder().join(name), Some(self.jailed.slot.resources.uid));
        lchown(&path, id, id).with_context(|| format!("changing the owner of {}", path.display()))
    }

    pub async fn launch(self, launch: Launch<'_>) -> Result<Jailed> {
        self.jailed.slot.resources.cgroup.limit(launch.limits)?;
        let (trees, targets): (Vec<_>, _) =
            launch.mounts.into_iter().map(|mount| (mount.tree, mount.target)).unzip();
        let request = ExecRequest {
            program: launch.program.into(),
            arguments: launch.arguments,
            targets,
            max_file_bytes: launch.max_file_bytes,
            huge_pages: launch.huge_pages,
            ignores_large_holes: launch.ignores_large_holes,
            reports_refusals: self.refusals.is_some(),
        };
        let trees: Vec<_> = trees.iter().map(AsFd::as_fd).collect();
        self.jailer.send(&request, &trees).await.context("the slot's jailer has died")?;
        // If the jailer has failed, its log says why.
        if let Some(refusals) = self.refusals
            && let Ok(((), listeners)) = self.jailer.receive().await
        {
            listeners.into_iter().for_each(|listener| refusals.record(listener));
        }
        Ok(self.jailed)
    }

    /// Tells the slot's supervisor to start a container. The slot's pool must be configured for
    /// containers.
    pub async fn launch_container(
        self,
        start: impl Serialize + Sync,
        mounts: Vec<Mount>,
        limits: Limits,
    ) -> Result<Jailed> {
        self.jailed.limit(limits)?;
        let targets = mounts.iter().map(|mount| mount.target.path.clone()).collect();
        let trees: Vec<_> = mounts.iter().map(|mount| mount.tree.as_fd()).collect();
        let request = StartRequest { start, targets };
        self.jailer.send(&request, &trees).await.context("the slot's supervisor has died")?;
        Ok(self.jailed)
    }
}

impl Jailed {
    fn new(
        slot: Slot,
        lease: Lease,
        process: Process,
        [console, errors]: [Log; 2],
        cleaner: UnboundedSender<Job>,
    ) -> Self {
        let oom_kills_before = slot.resources.cgroup.oom_kills();
        Self {
            slot,
            lease,
            process: process.into(),
            console,
            errors,
            oom_kills_before,
            cleaner: Some(cleaner),
        }
    }

    /// Takes over the VMM that an earlier daemon left in this slot, if it is still running.
    pub(crate) fn adopt(
        resources: &SlotResources,
        lease: Lease,
        cleaner: UnboundedSender<Job>,
    ) -> Result<Option<Self>> {
        // The cgroup may also hold a jailer that the last daemon started just before it died.
        let is_vmm = |process: &Process| {
            let name = std::fs::read(format!("/proc/{}/comm", process.pid)).unwrap_or_default();
            let is_supervisor = name.trim_ascii_end() == SUPERVISOR_NAME.to_bytes();
            rustix::fs::stat(format!("/proc/{}/", process.pid))
                .is_ok_and(|found| found.st_uid == if is_supervisor { 0 } else { resources.uid })
        };
        let mut processes = resources.cgroup.processes();
        processes.sort_by_key(is_vmm);
        // If a container's supervisor has died, the remaining processes are in another network
        // namespace than the slot's, so they can't be adopted.
        let Some(process) =
            processes.pop().filter(|it| is_vmm(it) || !resources.cgroup.has_container())
        else {
            return Ok(None);
        };
        let pid = process.pid;
        let open = || {
            io::Result::Ok((
                Namespace::of_process(pid)?,
                [Log::of_process(pid, 1)?, Log::of_process(pid, 2)?],
            ))
        };
        let (namespace, logs) = match open() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.with_context(|| format!("adopting process {pid}"))?,
        };
        let slot = Slot { resources: resources.clone(), namespace: namespace.into() };
        Ok(Some(Self::new(slot, lease, process, logs, cleaner)))
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// A descriptor that becomes readable when the process has ended.
    pub fn pidfd(&self) -> io::Result<std::os::fd::OwnedFd> {
        self.process.pidfd()
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn namespace(&self) -> &Arc<Namespace> {
        &self.slot.namespace
    }

    pub fn folder(&self) -> PathBuf {
        self.slot.resources.vm_folder()
    }

    pub fn limit(&self, limits: Limits) -> Result<()> {
        self.slot.resources.cgroup.limit(limits)
    }

    pub fn handle(&self) -> JailHandle {
        self.slot.resources.handles.handle(&self.slot.resources.cgroup, &self.process)
    }

    /// Gives it as much CPU on a busy host as `count` sandboxes get together.
    pub fn set_cpu_weight(&self, count: u32) -> Result<()> {
        self.slot.resources.handles.set_sandboxes(&self.slot.resources.cgroup, count)
    }

    pub fn swap_file(&self) -> PathBuf {
        self.slot.resources.swap_file()
    }

    pub fn meter(&self) -> Meter {
        Meter { pid: self.process.pid, cgroup: self.slot.resources.cgroup.clone() }
    }

    pub fn activity(&self) -> io::Result<Activity> {
        let namespace = &self.slot.namespace;
        Ok(Activity {
            cpu: self.meter().cpu_time()?,
            packets: namespace.packets()?,
            connections: namespace.connections()?,
        })
    }

    /// Connects to the socket that the VMM has at [`inside::CONTROL_FD`]. That works from the
    /// moment of launch: the connection waits until the VMM accepts it.
    pub fn connect(&self) -> io::Result<tokio::net::UnixStream> {
        use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        self.slot.resources.with_control_path(|path| {
            Ok(rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?)
        })?;
        tokio::net::UnixStream::from_std(UnixStream::from(socket))
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    /// Waits for the process to exit, and describes how, in words that complete the sentence "the
    /// VMM ...".
    pub async fn exited(&self) -> String {
        self.process.exited().await;
        if self.slot.resources.cgroup.oom_kills() > self.oom_kills_before {
            return "was killed for want of memory".into();
        }
        self.process.exit_reason().unwrap_or_else(|| "exited".into())
    }

    /// The end of the VMM's own error output. It may contain host paths, so show it only to the
    /// operator.
    pub fn errors(&self) -> String {
        self.errors.summary()
    }

    /// What the guest last wrote to its console.
    pub fn console(&self) -> String {
        self.console.summary()
    }

    /// Kills the process, and keeps the slot's files.
    pub async fn stop(mut self) -> StoppedSlot {
        let cleaner = self.cleaner.take().expect("only what consumes it takes this");
        // If this times out, so will `StoppedSlot::folder`, which reports the error.
        let _ = tokio::time::timeout(EXIT_TIMEOUT, self.process.kill_and_wait()).await;
        StoppedSlot { resources: self.slot.resources.clone(), lease: self.lease.clone(), cleaner }
    }

    /// Lets the process run on, for the next daemon to adopt.
    pub fn abandon(mut self) {
        self.cleaner = None;
    }
}

impl Drop for Jailed {
    fn drop(&mut self) {
        if let Some(cleaner) = &self.cleaner {
            self.process.kill();
            // If the pool has closed, the daemon cleans the slot at its next start.
            let _ = cleaner.send(Job::Clean(self.slot.clone(), self.process.clone()));
        }
    }
}
