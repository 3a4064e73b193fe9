//! A process, held by a pidfd so that a signal can't reach another process that has reused its pid.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use procfs::FromRead;
use procfs::process::Stat;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use rustix::thread::UnshareFlags;
use sandboxd_net::Namespace;
use tokio::io::unix::AsyncFd;

/// How long to wait for a jailed process to exit after it has been killed.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    pidfd: AsyncFd<OwnedFd>,
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let raw = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
        let pidfd = sandboxd_net::register(pidfd_open(raw, PidfdFlags::empty())?)?;
        Ok(Self { pid, pidfd })
    }

    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        self.pidfd.get_ref().try_clone()
    }

    pub fn kill(&self) {
        // It fails only if the process is dead already.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    pub async fn exited(&self) {
        // Readiness is never cleared, so every later call returns at once.
        let _ = self.pidfd.readable().await;
    }

    /// Describes how the process exited. Only its parent can learn that, so this is `None` for an
    /// adopted process.
    pub fn exit_reason(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok()??;
        let exited = status.exit_status().map(|code| format!("exited with status {code}"));
        exited
            .or(status.terminating_signal().map(|signal| format!("was killed by signal {signal}")))
    }

    pub async fn kill_and_wait(&self) {
        self.kill();
        self.exited().await;
        // Reaps the process. This fails harmlessly if it is not our child.
        let _ = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED);
    }
}

/// The user and system CPU time of all threads of a process.
pub fn cpu_time(pid: u32) -> io::Result<Duration> {
    let stat =
        Stat::from_read(File::open(format!("/proc/{pid}/stat"))?).map_err(io::Error::other)?;
    Ok(Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second()))
}

/// Starts the command as the first process of a new PID namespace, and returns its pid. When that
/// process dies, the kernel kills all others in the namespace.
pub async fn spawn_as_init(mut command: Command, namespace: Arc<Namespace>) -> Result<u32> {
    let (sender, spawned) = tokio::sync::oneshot::channel();
    // A thread can unshare its PID namespace only once, so each spawn needs a new thread.
    std::thread::Builder::new().spawn(move || {
        let child = namespace.enter(|| {
            sandboxd_sys::thread::unshare(UnshareFlags::NEWPID)?;
            command.spawn()
        });
        // The command holds the child's end of the channel.
        drop(command);
        sender.send(child.map(|child| child.id()))
    })?;
    Ok(spawned.await??)
}
