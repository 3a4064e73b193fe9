//! The supervisor's main loop. The process has only one thread, because it forks.
//!
//! ```text
//!          Start             Pause            Checkpoint
//! waiting -------> running ---------> paused ------------> held by CRIU
//!                     ^                  |                      |
//!                     +----- Resume -----+----------------------+
//! ```
//!
//! The supervisor exits when the agent does, or when a start fails.
#![expect(unsafe_code, reason = "it inherits its control socket as a number")]

use std::convert::Infallible;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail, ensure};
use guest_protocol::Shutdown;
use guest_protocol::container::Size;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::FdFlags;
use rustix::mount::MountFlags;
use rustix::process::{Pid, PidfdFlags, Resource, WaitId, WaitIdOptions, pidfd_open, waitid};
use sandboxd_jail::root::{enter_namespaces, restrict_mount};
use sandboxd_jail::{SUPERVISOR_NAME, Setup, StartRequest, inside};
use sandboxd_net::{Namespace, channel};

use crate::criu::{self, PendingDump};
use crate::disk::{self, Disk};
use crate::init::{InitProcess, InitStart, forbid_nested_users};
use crate::{Reply, Request, Start, buildah, cgroup, root, supervisor_root};

pub fn run_supervisor() -> Result<Infallible> {
    sandboxd_jail::close_from(inside::CONTROL_FD.cast_unsigned() + 1)?;
    // SAFETY: the daemon has put the socket there, and nothing else here uses that number.
    let control = unsafe { UnixListener::from_raw_fd(inside::CONTROL_FD) };
    rustix::io::fcntl_setfd(&control, FdFlags::CLOEXEC)?;
    let daemon = std::io::stdin();
    let (setup, _): (Setup, _) = channel::receive(&daemon)?;
    let containers = setup.containers.as_ref().context("this slot is for a VMM")?;
    let first_id = containers.first_id;

    enter_namespaces(&setup.cgroups)?;
    rustix::process::umask(0o022.into());
    sandboxd_jail::limit(Resource::Core, 0)?;
    let blank = File::open(&containers.blank_disk).context("opening the blank disk")?;
    let cgroup_with = |file| setup.cgroups.iter().find(|it| it.join(file).exists()).cloned();
    let binds = vec![
        (setup.folder.clone(), inside::VM),
        (
            cgroup_with("cgroup.kill").context("containers need cgroup v2 mounted")?,
            supervisor_root::CGROUP,
        ),
        (cgroup_with("memory.stat").context("no memory cgroup")?, supervisor_root::MEMORY_CGROUP),
    ];
    supervisor_root::enter(&setup.root, binds).context("building the supervisor's root")?;
    criu::install_kdat(&containers.criu_kdat)?;
    root::prepare(first_id).context("building /dev and /sys")?;
    cgroup::create(first_id)?;
    let init_process = InitProcess::fork(first_id)?;
    let network = connect(init_process.pid)?;
    let mut blank = Some(Disk::copy_of(&blank).context("making a disk")?);

    channel::send(&daemon, &(), &[])?;
    let (StartRequest::<Start> { start, targets }, trees) = channel::receive(&daemon)?;
    rustix::thread::set_name(SUPERVISOR_NAME)?;

    ensure!(trees.len() == targets.len(), "a mount is missing from the request");
    let users = init_process.users()?;
    for (tree, target) in trees.into_iter().zip(&targets) {
        if (0..start.layers).any(|height| supervisor_root::layer(height) == *target) {
            root::map_owners(&tree, &users)?;
        }
        supervisor_root::attach(tree, target)?;
    }
    restrict_mount(inside::TEMPLATE, MountFlags::RDONLY | MountFlags::NODEV)?;
    blank.take_if(|_| !start.has_disk).map_or_else(Disk::open_existing, Ok)?.attach()?;
    let root_layers = if start.buildah_images.is_some() { 1 } else { start.layers };
    root::mount_overlay(root_layers, &users, first_id)?;
    drop(users);
    root::check_mount_points()?;

    let agent = match &start.checkpoint {
        None => init_process.start(&InitStart {
            size: Size { cpus: start.cpus, memory_bytes: start.memory_bytes },
            buildah_mounts: start
                .buildah_images
                .as_deref()
                .map(buildah::prepare_mounts)
                .transpose()?,
        })?,
        Some(folder) => {
            init_process.kill()?;
            in_slot(async |slot| slot.retire_veth().await)?;
            let limits = root::shm_limits(start.memory_bytes)?;
            rustix::mount::mount_remount(root::EMPTY_SHM, root::SHM_FLAGS, limits)?;
            criu::restore(folder, first_id, |pid| connect(pid).and(forbid_nested_users(pid)))?
        }
    };
    // After a restore this namespace is unused. Dropping it only now keeps the kernel's teardown
    // from delaying the restore.
    drop(network);

    let pidfd = pidfd_open(agent, PidfdFlags::empty())?;
    let mut container = Container { agent, is_running: true, pending_dump: None };
    loop {
        let mut ready = [PollFd::new(&pidfd, PollFlags::IN), PollFd::new(&control, PollFlags::IN)];
        poll(&mut ready, None)?;
        if !ready[0].revents().is_empty() {
            let ended = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
            let status = ended.ok().flatten().and_then(|it| it.exit_status());
            if let Some(shutdown) = status.and_then(Shutdown::of_exit_status) {
                println!("{}", shutdown.console_line());
            }
            bail!("the container's first process has ended");
        }
        // Errors are ignored, because a daemon may abandon a request or die.
        if let Ok((daemon, _)) = control.accept()
            && let Ok(Request::Export) = container.handle_request(&daemon)
        {
            // A failure ends the supervisor, so that a truncated layer can't be mistaken for a
            // complete one.
            let upper = format!("{}/upper", disk::MOUNTED);
            guest_layer::pack(upper.as_ref(), BufWriter::with_capacity(256 << 10, daemon))
                .context("packing the layer")?;
        }
        // Unmounting is slow, so an unused blank disk is dropped only after the first request.
        drop(blank.take());
    }
}

/// Connects the network namespace of `pid` to the slot's by a veth pair, and returns it.
fn connect(pid: Pid) -> Result<Namespace> {
    let guest = Namespace::of_process(pid.as_raw_pid().cast_unsigned())?;
    in_slot(async |slot| slot.create_veth(&guest).await).context("connecting the container")?;
    Ok(guest)
}

fn in_slot(work: impl AsyncFnOnce(&Namespace) -> Result<()>) -> Result<()> {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    tokio.block_on(work(&Namespace::of_process(std::process::id())?))
}

struct Container {
    agent: Pid,
    is_running: bool,
    pending_dump: Option<PendingDump>,
}

impl Container {
    /// Reads one request, executes it and replies. Returns the request if it succeeded.
    fn handle_request(&mut self, mut daemon: &UnixStream) -> Result<Request> {
        let mut line = String::new();
        BufReader::new(daemon).read_line(&mut line)?;
        let request = serde_json::from_str(&line)?;
        let reply: Reply =
            self.execute(&request).map(|()| self.is_running).map_err(|error| format!("{error:#}"));
        daemon.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
        reply.map(|_| request).map_err(anyhow::Error::msg)
    }

    fn release(&mut self) -> Result<()> {
        self.pending_dump.take().map_or(Ok(()), PendingDump::release)
    }

    fn execute(&mut self, request: &Request) -> Result<()> {
        match request {
            Request::IsRunning => {}
            Request::Pause if !self.is_running => {}
            Request::Pause => {
                self.is_running = false;
                cgroup::freeze()?;
            }
            Request::Resume => {
                let released = self.release();
                cgroup::thaw()?;
                self.is_running = true;
                released?;
            }
            Request::Release => self.release()?,
            // The remaining requests need a paused container. An export, for example, walks its
            // files as root, so none may change meanwhile.
            _ if self.is_running => bail!("the container is not paused"),
            Request::Flush => disk::flush()?,
            Request::Export => {}
            Request::Checkpoint { folder, max_bytes } => {
                self.release()?;
                // CRIU writes a shared page once for each process that maps it, so a checkpoint can
                // be much larger than the memory in use.
                let bytes = cgroup::anonymous_bytes()?;
                ensure!(
                    bytes <= *max_bytes,
                    "its processes hold {} MiB if each is counted alone, and at most {} can be saved",
                    bytes >> 20,
                    max_bytes >> 20
                );
                self.pending_dump = Some(criu::dump(self.agent, folder)?);
            }
        }
        Ok(())
    }
}
