//! One run of CRIU, driven through its RPC. The field numbers come from CRIU's `images/rpc.proto`.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use command_fds::{CommandFdExt, FdMapping};
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;
use sandboxd_net::channel;

pub const PROGRAM: &str = "/usr/sbin/criu";
const WORK: &str = "/tmp";
const LOG: &str = "criu.log";
const NOTIFY: i32 = 6;
pub const NFTABLES_LOCK: i32 = 2;
pub const NO_LOCK: i32 = 3;

#[derive(Clone, Copy)]
pub enum RequestType {
    Dump = 1,
    Restore = 2,
}

#[derive(Message)]
pub struct Options {
    #[prost(int32, required, tag = "1")]
    pub images_dir_fd: i32,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(bool, optional, tag = "3")]
    pub leave_running: Option<bool>,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(string, tag = "10")]
    pub log_file: String,
    #[prost(bool, tag = "12")]
    pub notify_scripts: bool,
    #[prost(string, optional, tag = "13")]
    pub root: Option<String>,
    #[prost(int32, optional, tag = "17")]
    pub work_dir_fd: Option<i32>,
    #[prost(bool, tag = "18")]
    pub link_remap: bool,
    #[prost(int32, optional, tag = "34")]
    pub manage_cgroups_mode: Option<i32>,
    #[prost(uint32, tag = "35")]
    pub ghost_limit: u32,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(uint32, tag = "38")]
    pub empty_ns: u32,
    #[prost(string, optional, tag = "44")]
    pub freeze_cgroup: Option<String>,
    #[prost(bool, tag = "46")]
    pub tcp_skip_in_flight: bool,
    /// Set only for a dump. A restore uses the method that its dump used.
    #[prost(int32, optional, tag = "64")]
    pub network_lock: Option<i32>,
    #[prost(string, tag = "68")]
    pub images_dir: String,
}

impl Options {
    pub fn base(folder: &str) -> Self {
        const IGNORE_CGROUPS: i32 = 0;
        Self {
            images_dir_fd: -1,
            images_dir: folder.into(),
            log_file: LOG.into(),
            notify_scripts: true,
            tcp_established: true,
            tcp_skip_in_flight: true,
            file_locks: true,
            link_remap: true,
            ghost_limit: u32::MAX,
            manage_cgroups_mode: Some(IGNORE_CGROUPS),
            empty_ns: libc::CLONE_NEWNET.cast_unsigned(),
            ..Self::default()
        }
    }
}

#[derive(Message)]
struct Call {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
    #[prost(bool, tag = "3")]
    notify_success: bool,
}

#[derive(Message)]
struct Response {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(bool, tag = "2")]
    success: bool,
    #[prost(message, optional, tag = "4")]
    restored: Option<Restored>,
    #[prost(message, optional, tag = "5")]
    notice: Option<Notice>,
}

#[derive(Message)]
struct Restored {
    #[prost(int32, tag = "1")]
    pid: i32,
}

#[derive(Message)]
struct Notice {
    #[prost(string, tag = "1")]
    stage: String,
    #[prost(int32, tag = "2")]
    pid: i32,
}

/// Progress reported by CRIU, with the pid of the container's first process where CRIU gives it.
pub enum Event {
    /// CRIU has reached the named stage, and waits there until the next event is requested.
    Reached(String, Option<Pid>),
    Done(Option<Pid>),
}

pub struct Worker {
    socket: OwnedFd,
    child: Child,
    is_waiting: bool,
    _work: File,
}

impl Worker {
    pub fn start(request: RequestType, options: Options) -> Result<Self> {
        let ((socket, theirs), work) = (channel::pair()?, File::open(WORK)?);
        let mut command = Command::new(PROGRAM);
        command.args(["swrk", "3"]).env_clear().env("PATH", "/usr/bin").stdin(Stdio::null());
        // Fault 130 tells CRIU not to use hardware breakpoints. It then steps by system calls, as
        // on hosts that have none. Setting the first breakpoint after a pause costs 15 ms of
        // kernel-wide synchronization.
        command.env("CRIU_FAULT", "130");
        command.fd_mappings(vec![FdMapping { parent_fd: theirs, child_fd: 3 }])?;
        let child = command.spawn().context("running CRIU")?;
        let options = Some(Options { work_dir_fd: Some(work.as_raw_fd()), ..options });
        let worker = Self { socket, child, is_waiting: false, _work: work };
        worker.send(&Call { kind: request as i32, options, notify_success: false })?;
        Ok(worker)
    }

    fn send(&self, call: &Call) -> Result<()> {
        rustix::net::send(&self.socket, &call.encode_to_vec(), SendFlags::NOSIGNAL)?;
        Ok(())
    }

    fn acknowledge(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_waiting) {
            self.send(&Call { kind: NOTIFY, options: None, notify_success: true })?;
        }
        Ok(())
    }

    /// Lets CRIU continue, and returns whether its next event arrives `within` the given time.
    pub fn poll_event(&mut self, within: Duration) -> Result<bool> {
        self.acknowledge()?;
        Ok(poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&within.try_into()?))? > 0)
    }

    pub fn next(&mut self) -> Result<Event> {
        self.acknowledge()?;
        let mut buffer = vec![0; 16 << 10];
        let (length, _) = rustix::net::recv(&self.socket, &mut buffer[..], RecvFlags::empty())?;
        match Response::decode(&buffer[..length])? {
            Response { kind: NOTIFY, notice: Some(notice), .. } => {
                self.is_waiting = true;
                Ok(Event::Reached(notice.stage, Pid::from_raw(notice.pid)))
            }
            Response { success: true, restored, .. } => {
                Ok(Event::Done(restored.and_then(|it| Pid::from_raw(it.pid))))
            }
            _ => bail!(errors(&fs::read(format!("{WORK}/{LOG}")).unwrap_or_default())),
        }
    }
}

impl Drop for Worker {
    /// Closes the socket, which makes CRIU roll back and exit.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        let _ = self.child.wait();
    }
}

/// Summarizes the first errors in a CRIU log, which are the cause of the later ones.
pub fn errors(log: &[u8]) -> String {
    let log = String::from_utf8_lossy(log);
    let errors =
        log.lines().filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1));
    // CRIU logs an error when it can't raise its descriptor limit, but carries on.
    let first: Vec<_> = errors.filter(|error| !error.contains("RLIMIT_NOFILE")).take(3).collect();
    format!("CRIU failed: {}", first.join("; ").replace(char::is_control, " "))
}
