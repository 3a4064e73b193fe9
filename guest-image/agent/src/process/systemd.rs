//! Runs systemd for a template that asks for it.
//!
//! systemd must be process 1, and so must the agent, to be safe from signals. So systemd is the
//! init of a PID namespace below the agent's, in which commands run too. Nothing in there can see
//! the agent. systemd takes this for a container, and ends its namespace when it is told to shut
//! down.
#![expect(unsafe_code, reason = "the child mounts /proc between fork and exec")]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use guest_protocol::Level;
use parking_lot::Mutex;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::process::{Pid, PidfdFlags, Signal, WaitStatus, kill_process, pidfd_open};
use tokio::sync::OnceCell;

use super::cgroup::open_init_scope;
use super::exec::{PidNamespace, Program};
use super::reaper::Reaper;
use crate::boot::INERT;
use crate::journal::Journal;

/// Once `/proc` is systemd's, in which the agent has no entry, this is the agent's own.
pub const AGENTS_PROC: &str = "/dev/.proc";

/// What would undo the agent's work, or wait for something that never comes. Each is below `/run`,
/// so a file of the same name below `/etc` takes precedence.
const MASKED: [&str; 8] = [
    "systemd/network/99-default.link",
    "systemd/system/getty.target",
    "systemd/system/systemd-firstboot.service",
    "systemd/system/systemd-machine-id-commit.service",
    "systemd/system/systemd-networkd-wait-online.service",
    "systemd/system/systemd-remount-fs.service",
    // These two keep the files of /tmp on the disk, and through a reboot.
    "systemd/system/tmp.mount",
    "tmpfiles.d/tmp.conf",
];
/// Each sandbox has a new machine id, and `journalctl` reads another id's files only below `/run`.
const JOURNAL_SETTINGS: (&str, &str) =
    ("systemd/journald.conf.d/00-sandboxd.conf", "[Journal]\nStorage=volatile\n");

#[derive(Default)]
pub struct Systemd {
    started: OnceCell<()>,
    pidfd: Arc<Mutex<Option<Arc<OwnedFd>>>>,
}

impl Systemd {
    /// None unless it runs.
    pub fn pidfd(&self) -> Option<Arc<OwnedFd>> {
        self.pidfd.lock().clone()
    }

    /// Only the first call starts it. If it fails or crashes, commands run on without it, so that
    /// the owner can still reach the files.
    pub async fn start(&self, reaper: &Reaper, journal: Arc<Journal>) {
        let shared = self.pidfd.clone();
        let go_on_without = move |why: String| {
            *shared.lock() = None;
            let _ = mount_bind(AGENTS_PROC, "/proc");
            journal.record(Level::Error, format!("systemd {why}"), &[]);
        };
        let start = async || {
            let hold = reaper.hold().await;
            let (pid, pidfd) = match spawn() {
                Ok(spawned) => spawned,
                Err(error) => return go_on_without(format!("did not start: {error}")),
            };
            *self.pidfd.lock() = Some(pidfd.into());
            let exit = hold.watch(pid);
            tokio::spawn(async move {
                let status = exit.await.expect("the reaper outlives it");
                match shutdown_signal(status) {
                    Some(signal) => drop(kill_process(Pid::INIT, signal)),
                    None => go_on_without(format!("has ended: {status:?}")),
                }
            });
        };
        self.started.get_or_init(start).await;
    }
}

/// When the init of a PID namespace calls `reboot`, Linux reports it as killed by SIGHUP for a
/// restart, or else by SIGINT. The result asks the agent for the same: see [`crate::power`].
fn shutdown_signal(status: WaitStatus) -> Option<Signal> {
    match status.terminating_signal()? {
        libc::SIGHUP => Some(Signal::TERM),
        libc::SIGINT => Some(Signal::USR2),
        _ => None,
    }
}

fn spawn() -> io::Result<(u32, OwnedFd)> {
    fs::create_dir(AGENTS_PROC)?;
    mount_bind("/proc", AGENTS_PROC)?;
    // Otherwise the next mount on /proc would cover this too.
    mount_change(AGENTS_PROC, MountPropagationFlags::PRIVATE)?;
    let in_run = |name| {
        let path = Path::new("/run").join(name);
        fs::create_dir_all(path.parent().expect("it was joined")).map(|()| path)
    };
    MASKED.into_iter().try_for_each(|name| symlink("/dev/null", in_run(name)?))?;
    fs::write(in_run(JOURNAL_SETTINGS.0)?, JOURNAL_SETTINGS.1)?;

    let env = [("PATH", "/usr/lib/systemd:/lib/systemd"), ("container", "other")];
    let env = BTreeMap::from(env.map(|(name, value)| (name, value.into())));
    let program = Program::new("systemd", &["--show-status=no".into()], env)?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let enter = || {
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::process::setsid()?;
        Ok(rustix::mount::mount(c"proc", c"/proc", c"proc", INERT, None)?)
    };
    // SAFETY: `enter` makes only raw system calls. It neither allocates nor takes a lock.
    let pid = unsafe { program.spawn(&open_init_scope()?, PidNamespace::New, enter) }?.outer;
    let child = Pid::from_raw(pid.cast_signed()).expect("a child's pid is positive");
    Ok((pid, pidfd_open(child, PidfdFlags::empty())?))
}
