//! Starts a program as a user, in a session and a cgroup of its own.
#![expect(unsafe_code, reason = "the child changes its credentials between fork and exec")]

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use guest_protocol::BUILDAH_PARAMETER;
use guest_protocol::container::USER_THREADS;
use guest_protocol::{DEFAULT_PATH, Identity};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use rustix::thread::{
    CapabilitySet, remove_capability_from_bounding_set, set_thread_gid, set_thread_groups,
    set_thread_uid,
};
use tokio::time::Instant;

use super::cgroup::Cgroup;
use super::exec::{PidNamespace, Pids, Program};
use super::script;
use super::wire::StartRequest;
use crate::boot::has_parameter;
use crate::error::Error;
use crate::users::User;

/// The settings for a command that don't come from the body of its request.
pub struct StartOptions {
    pub identity: Arc<Identity>,
    /// The user to run as, or `None` for the sandbox's default user.
    pub username: Option<String>,
    /// When the command is killed if it is still running.
    pub deadline: Option<Instant>,
    pub is_container: bool,
    /// A pidfd of systemd, if that runs. The command then starts in its PID namespace.
    pub systemd: Option<Arc<OwnedFd>>,
}

pub struct Spawned {
    pub pids: Pids,
    pub user: String,
    pub cgroup: Cgroup,
    pub stdio: Ends,
}

/// Our ends of the child's standard streams.
pub enum Ends {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

pub fn spawn(options: &StartOptions, request: &StartRequest) -> Result<Spawned, Error> {
    let config = &request.process;
    let user = User::find(options.username.as_deref(), &options.identity)?;
    let asked = config.cwd.as_deref().unwrap_or_default();
    let cwd = match user.resolve(asked) {
        cwd if cwd.is_dir() => cwd,
        // Accounts such as `nobody` have no home.
        cwd if asked.is_empty() && cwd == user.home => "/".into(),
        cwd => {
            return Err(Error::invalid(format!(
                "cwd '{}' does not exist as a directory",
                cwd.display()
            )));
        }
    };
    if let Some(name) = config.envs.keys().find(|name| name.is_empty() || name.contains('=')) {
        return Err(Error::invalid(format!("'{name}' can't name an environment variable")));
    }

    let mut env = BTreeMap::from([
        ("PATH", OsString::from(DEFAULT_PATH)),
        ("HOME", user.home.clone().into()),
        ("USER", user.name.clone().into()),
        ("LOGNAME", user.name.clone().into()),
        ("SHELL", user.shell.clone().into()),
    ]);
    let given = options.identity.env.iter().chain(&config.envs);
    env.extend(given.map(|(name, value)| (name.as_str(), value.into())));

    let starting = format!("starting '{}' in {}", config.cmd, cwd.display());
    let name = program_for(&config.cmd);
    let program = Program::new(name, &script::fit(name, &config.args), env);
    program.and_then(|program| launch(&program, request, user, &cwd, options)).map_err(|error| {
        match error.kind() {
            // `not_found` would tell the client that a process is missing.
            io::ErrorKind::NotFound => Error::invalid(format!("{starting}: {error}")),
            io::ErrorKind::ArgumentListTooLong => Error::invalid(format!(
                "{starting}: a variable or an argument may have 128 KiB, and all of them with a \
                 shell's script 2 MiB; write the rest to a file"
            )),
            _ => Error::io(starting, error),
        }
    })
}

/// Clients run every command with `/bin/bash`, which an image may lack.
fn program_for(name: &str) -> &str {
    let shells = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"];
    let found = || shells.into_iter().find(|path| Path::new(path).exists());
    if name == shells[0] { found().unwrap_or(name) } else { name }
}

fn launch(
    program: &Program,
    request: &StartRequest,
    user: User,
    cwd: &Path,
    options: &StartOptions,
) -> io::Result<Spawned> {
    let (stdio, [stdin, stdout, stderr]) = match &request.pty {
        Some(pty) => open_terminal(pty.size.into(), &user)?,
        None => open_pipes(request.stdin.unwrap_or(true), &user)?,
    };
    let cgroup = Cgroup::create()?;
    let cwd = CString::new(cwd.as_os_str().as_bytes())?;
    let groups: Vec<Gid> = user.groups().into_iter().map(Gid::from_raw).collect();
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let (has_terminal, may_mount) = (request.pty.is_some(), has_parameter(BUILDAH_PARAMETER));

    let enter = move || {
        rustix::stdio::dup2_stdin(&stdin)?;
        rustix::stdio::dup2_stdout(&stdout)?;
        rustix::stdio::dup2_stderr(&stderr)?;
        if options.is_container {
            restrict_in_container(may_mount)?;
        }
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        set_thread_uid(uid)?;
        Ok(rustix::process::chdir(cwd.as_c_str())?)
    };
    let namespace = options.systemd.as_deref().map_or(PidNamespace::Own, PidNamespace::Of);
    // SAFETY: `enter` makes only raw system calls. It neither allocates nor takes a lock.
    let pids = unsafe { program.spawn(&cgroup.open()?, namespace, enter) }?;
    Ok(Spawned { pids, user: user.name, cgroup, stdio })
}

/// Protects the agent from a command in a container, which has no cgroup controllers. The command
/// is killed first when memory runs out, has a limit on its threads, and loses `CAP_SYS_ADMIN`
/// unless it `may_mount`.
fn restrict_in_container(may_mount: bool) -> io::Result<()> {
    let score = rustix::fs::open(
        c"/proc/self/oom_score_adj",
        OFlags::WRONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    rustix::io::write(score, b"1000")?;
    let most = getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX).min(USER_THREADS.into());
    setrlimit(Resource::Nproc, Rlimit { current: Some(most), maximum: Some(most) })?;
    if !may_mount {
        remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN)?;
    }
    Ok(())
}

/// Returns the agent's ends of the pipes, and the child's stdin, stdout and stderr.
fn open_pipes(with_stdin: bool, user: &User) -> io::Result<(Ends, [OwnedFd; 3])> {
    // The user owns the pipes, or else `echo > /dev/stderr` would be denied.
    let pipe = || -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        std::os::unix::fs::fchown(&reader, Some(user.uid), Some(user.gid))?;
        Ok((reader.into(), writer.into()))
    };
    let (input, stdin) = with_stdin.then(pipe).transpose()?.unzip();
    let input = input.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?;
    let ((stdout, output), (stderr, errors)) = (pipe()?, pipe()?);
    Ok((Ends::Pipes { stdin, stdout, stderr }, [input, output, errors]))
}

fn open_terminal(size: Winsize, user: &User) -> io::Result<(Ends, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    termios::tcsetwinsize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    std::os::unix::fs::fchown(&theirs, Some(user.uid), None)?;
    // Backspace then erases a character, not a byte.
    let mut settings = termios::tcgetattr(&theirs)?;
    settings.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    Ok((Ends::Terminal(ours), [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}
