//! Forks straight into a cgroup, which the standard library can't. Joining one afterwards waits
//! for the whole kernel, some milliseconds, unless the host has mounted cgroups to favour that.
#![expect(unsafe_code, reason = "clone3 and execve have no safe wrapper")]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsString, c_char};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Which PID namespace a program starts in.
#[derive(Clone, Copy)]
pub enum PidNamespace<'a> {
    Own,
    /// A new one, whose init it is.
    New,
    /// That of the process with this pidfd.
    Of(&'a OwnedFd),
}

#[derive(Clone, Copy)]
pub struct Pids {
    /// The pid by which the agent signals and collects it.
    pub outer: u32,
    /// The pid that it and other commands see.
    pub inner: u32,
}

pub struct Program {
    /// Where it may be, in order.
    paths: Vec<CString>,
    arguments: Vec<CString>,
    env: Vec<CString>,
}

impl Program {
    /// A name with no slash is looked for in the `PATH` of `env`.
    pub fn new(
        name: &str,
        arguments: &[String],
        env: BTreeMap<&str, OsString>,
    ) -> io::Result<Self> {
        let paths = match env.get("PATH").filter(|_| !name.contains('/') && !name.is_empty()) {
            Some(path) => std::env::split_paths(path).map(|folder| folder.join(name)).collect(),
            None => vec![name.into()],
        };
        let words = [name].into_iter().chain(arguments.iter().map(String::as_str));
        let pair =
            |(name, value): (&str, OsString)| OsString::from_iter([name.into(), "=".into(), value]);
        Ok(Self {
            paths: strings(paths.into_iter().map(Into::into))?,
            arguments: strings(words.map(Into::into))?,
            env: strings(env.into_iter().map(pair))?,
        })
    }

    /// Returns once it runs. The caller collects it, also after a failure.
    ///
    /// # Safety
    ///
    /// `enter` runs in the child, where it may neither allocate nor take a lock.
    pub unsafe fn spawn(
        &self,
        cgroup: &File,
        namespace: PidNamespace,
        enter: impl Fn() -> io::Result<()>,
    ) -> io::Result<Pids> {
        let (arguments, env) = (pointers(&self.arguments), pointers(&self.env));
        let (mut reports, report) = io::pipe()?;
        // SAFETY: the struct has only integers, for which zero is valid.
        let mut clone: libc::clone_args = unsafe { std::mem::zeroed() };
        clone.flags = CLONE_INTO_CGROUP;
        clone.exit_signal = libc::SIGCHLD.cast_unsigned().into();
        clone.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        let mut joined = None;
        match namespace {
            PidNamespace::Own => {}
            PidNamespace::New => clone.flags |= u64::from(libc::CLONE_NEWPID.cast_unsigned()),
            PidNamespace::Of(process) => joined = Some(JoinedNamespace::of(process)?),
        }
        // SAFETY: as with fork. The child makes only system calls, and never returns.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw const clone, size_of_val(&clone)) };
        if pid == 0 {
            if joined.is_some() {
                let _ = rustix::io::write(&report, &std::process::id().to_ne_bytes());
            }
            let Err(error) = enter().and_then(|()| self.exec(&arguments, &env));
            let _ = rustix::io::write(report, &error.raw_os_error().unwrap_or(0).to_ne_bytes());
            // SAFETY: it takes only a number.
            unsafe { libc::_exit(127) };
        }
        let outer: u32 = pid.try_into().map_err(|_| io::Error::last_os_error())?;
        drop(report);
        let mut next_report = || {
            let mut number = [0; 4];
            reports.read_exact(&mut number).ok().map(|()| u32::from_ne_bytes(number))
        };
        let inner = joined.and_then(|_| next_report()).unwrap_or(outer);
        let Some(errno) = next_report() else { return Ok(Pids { outer, inner }) };
        // Its cgroup can be removed only once it has exited.
        if let Some(child) = Pid::from_raw(outer.cast_signed()) {
            let _ = waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        }
        Err(io::Error::from_raw_os_error(errno.cast_signed()))
    }

    fn exec(&self, arguments: &[*const c_char], env: &[*const c_char]) -> io::Result<Infallible> {
        // SAFETY: it takes only numbers. Rust ignores this signal, and a child would inherit that.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut errno = libc::ENOENT;
        for path in &self.paths {
            // SAFETY: each list has live strings, and a null pointer at its end.
            unsafe { libc::execve(path.as_ptr(), arguments.as_ptr(), env.as_ptr()) };
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR) => {}
                Some(libc::EACCES) => errno = libc::EACCES,
                _ => return Err(error),
            }
        }
        Err(io::Error::from_raw_os_error(errno))
    }
}

/// While this lives, the thread's children start in another PID namespace, and it can't start
/// threads. It holds a pidfd of the agent.
struct JoinedNamespace(OwnedFd);

impl JoinedNamespace {
    fn of(process: &OwnedFd) -> io::Result<Self> {
        let own = rustix::process::pidfd_open(Pid::INIT, rustix::process::PidfdFlags::empty())?;
        move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::PROCESS_ID)?;
        Ok(Self(own))
    }
}

impl Drop for JoinedNamespace {
    fn drop(&mut self) {
        // A thread can always return to its own namespace.
        let _ = move_into_thread_name_spaces(self.0.as_fd(), ThreadNameSpaceType::PROCESS_ID);
    }
}

/// Undoes what the agent has inherited, which each command would inherit in turn. A container's
/// agent descends from the daemon, and a shell makes a job in the background ignore SIGINT and
/// SIGQUIT.
pub fn reset_signals() -> io::Result<()> {
    // The kernel's `struct sigaction`, in which all zeros mean the default action. The C library's
    // own call would refuse the signals that it keeps for itself.
    let default = [0_u64; 4];
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
        let (old, mask_size) = (std::ptr::null_mut::<u64>(), size_of::<u64>());
        // SAFETY: it only reads the action. It refuses the signals that can't be changed.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), old, mask_size) };
    }
    // SAFETY: a set that is all zeros is an empty one.
    let none: libc::sigset_t = unsafe { std::mem::zeroed() };
    // SAFETY: the set is valid, and the old one is not asked for.
    match unsafe { libc::sigprocmask(libc::SIG_SETMASK, &raw const none, std::ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn strings(words: impl Iterator<Item = OsString>) -> io::Result<Vec<CString>> {
    words.map(|word| Ok(CString::new(word.into_vec())?)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}
