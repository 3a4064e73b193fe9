//! Starts a program as a user, in a session and a cgroup of its own.
#![expect(unsafe_code, reason = "the child changes its credentials between fork and exec")]

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use guest_protocol::DEFAULT_PATH;
use rustix::process::{Gid, Uid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use super::cgroup::Cgroup;
use super::wire::StartRequest;
use crate::connect::Call;
use crate::error::Error;
use crate::users::User;

pub struct Spawned {
    pub pid: u32,
    pub user: String,
    pub cgroup: Cgroup,
    pub stdio: Ends,
}

/// Our ends of the child's standard streams.
pub enum Ends {
    Pipes { stdin: Option<OwnedFd>, stdout: OwnedFd, stderr: OwnedFd },
    Terminal(OwnedFd),
}

pub fn spawn(call: &Call, request: &StartRequest) -> Result<Spawned, Error> {
    let config = &request.process;
    let user = call.user()?;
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

    let mut command = Command::new(&config.cmd);
    command
        .args(&config.args)
        .env_clear()
        .env("PATH", DEFAULT_PATH)
        .env("HOME", &user.home)
        .env("USER", &user.name)
        .env("LOGNAME", &user.name)
        .env("SHELL", &user.shell)
        .envs(&call.identity.env)
        .envs(&config.envs);

    let starting = format!("starting '{}' in {}", config.cmd, cwd.display());
    launch(command, request, user, &cwd).map_err(|error| match error.kind() {
        // `not_found` would tell the client that a process is missing.
        io::ErrorKind::NotFound => Error::invalid(format!("{starting}: {error}")),
        _ => Error::io(starting, error),
    })
}

fn launch(
    mut command: Command,
    request: &StartRequest,
    user: User,
    cwd: &Path,
) -> io::Result<Spawned> {
    let stdio = match &request.pty {
        Some(pty) => attach_terminal(&mut command, pty.size.into(), &user)?,
        None => attach_pipes(&mut command, request.stdin.unwrap_or(true), &user)?,
    };
    let cgroup = Cgroup::create()?;
    let door = cgroup.door()?;
    let cwd = CString::new(cwd.as_os_str().as_bytes())?;
    let groups: Vec<Gid> = user.groups().into_iter().map(Gid::from_raw).collect();
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let has_terminal = request.pty.is_some();

    let enter = move || {
        rustix::io::write(&door, b"0")?;
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        set_thread_uid(uid)?;
        Ok(rustix::process::chdir(cwd.as_c_str())?)
    };
    // SAFETY: `enter` makes only raw system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(enter) };
    let pid = command.spawn()?.id();
    Ok(Spawned { pid, user: user.name, cgroup, stdio })
}

fn attach_pipes(command: &mut Command, with_stdin: bool, user: &User) -> io::Result<Ends> {
    // The user owns the pipes, or else `echo > /dev/stderr` would be denied.
    let pipe = || -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        std::os::unix::fs::fchown(&reader, Some(user.uid), Some(user.gid))?;
        Ok((reader.into(), writer.into()))
    };
    let (theirs, stdin) = with_stdin.then(pipe).transpose()?.unzip();
    command.stdin(theirs.map_or_else(Stdio::null, Stdio::from));
    let (stdout, theirs) = pipe()?;
    command.stdout(theirs);
    let (stderr, theirs) = pipe()?;
    command.stderr(theirs);
    Ok(Ends::Pipes { stdin, stdout, stderr })
}

fn attach_terminal(command: &mut Command, size: Winsize, user: &User) -> io::Result<Ends> {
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
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    Ok(Ends::Terminal(ours))
}
