//! Supervises one command, from its start to its last byte of output.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use guest_protocol::{Level, UNSEEN_EXITS, UnseenExit};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitStatus, kill_process};
use rustix::termios::Winsize;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::cgroup::{Cgroup, oom_kills};
use super::pipe::Pipe;
use super::readers::{Frames, Readers};
use super::spawn::{Ends, Spawned, StartOptions, spawn};
use super::table::Processes;
use super::wire::{Config, End, Input, SendInput, StartRequest, Stream};
use crate::error::{Code, Error, blocking};
use crate::journal::Journal;

/// The most that a pipe can hold, and so the most that a dead process can have left in one.
const PIPE_MAX_BYTES: usize = 1 << 20;
const KILL_WAIT: Duration = Duration::from_secs(5);
/// A child may still be passing on what an exited command wrote, as in `exec > >(tee log)`. So the
/// output is read until it has been quiet for `QUIET`, but for `MAX_LINGER` at most.
const QUIET: Duration = Duration::from_millis(100);
const MAX_LINGER: Duration = Duration::from_secs(2);
const REMEMBERED_INPUTS: usize = 16;

pub struct Command {
    /// Its pid as it and its clients see it.
    pub pid: u32,
    outer_pid: u32,
    pub config: Config,
    pub tag: Option<String>,
    pub has_terminal: bool,
    pub readers: Readers,
    kills_children_on_exit: bool,
    state: Mutex<State>,
    /// Held for the length of a write, so that inputs don't interleave.
    input: tokio::sync::Mutex<Stdin>,
    exited: CancellationToken,
    signalled: CancellationToken,
    /// Cancelled when the agent stops waiting for children that hold the output open.
    cutoff: CancellationToken,
}

struct State {
    /// It stays after the end, for as long as children hold the output open.
    cgroup: Option<Cgroup>,
    terminal: Option<Arc<Pipe>>,
    ended_at: Option<Instant>,
}

#[derive(Default)]
struct Stdin {
    pipe: Option<Arc<Pipe>>,
    /// The ids of the latest inputs that had one.
    written: VecDeque<u64>,
}

type Source = (Arc<Pipe>, Stream);

impl Command {
    /// Starts a command and returns its first reader. Must not be cancelled.
    pub async fn start(
        processes: &Processes,
        journal: Arc<Journal>,
        options: StartOptions,
        request: StartRequest,
    ) -> Result<Frames, Error> {
        let deadline = options.deadline;
        let hold = processes.reaper.hold().await;
        let (spawned, request) =
            blocking(move || Ok((spawn(&options, &request)?, request))).await?;
        let exit = hold.watch(spawned.pids.outer);

        let (pid, line) = (spawned.pids.inner.to_string(), request.process.line());
        let fields = [("pid", &*pid), ("user", &spawned.user), ("command", &line)];
        journal.record(Level::Info, format!("process {pid} started"), &fields);
        let (command, sources) =
            Self::new(spawned, request).map_err(|error| Error::io("watching the output", error))?;
        let reader = command.readers.subscribe(command.pid, None);
        processes.insert(command.clone());

        tokio::spawn(async move {
            let (end, still_open) = command.supervise(sources, exit, deadline).await;
            let level = if end.exit_code == 0 { Level::Info } else { Level::Warn };
            let how = end.error.as_ref().unwrap_or(&end.status);
            journal.record(level, format!("process {pid} ended: {how}"), &[("pid", &pid)]);
            command.finish(end, still_open).await;
        });
        Ok(reader)
    }

    fn new(spawned: Spawned, mut request: StartRequest) -> io::Result<(Arc<Self>, Vec<Source>)> {
        if request.hides_envs {
            request.process.envs.clear();
        }
        let open = |fd| Pipe::new(fd).map(Arc::new);
        let (input, terminal, sources): (_, _, Vec<Source>) = match spawned.stdio {
            Ends::Pipes { stdin, stdout, stderr } => (
                stdin.map(open).transpose()?,
                None,
                vec![(open(stdout)?, Stream::Stdout), (open(stderr)?, Stream::Stderr)],
            ),
            Ends::Terminal(fd) => {
                let terminal = open(fd)?;
                (Some(terminal.clone()), Some(terminal.clone()), vec![(terminal, Stream::Pty)])
            }
        };
        let command = Self {
            pid: spawned.pids.inner,
            outer_pid: spawned.pids.outer,
            config: request.process,
            tag: request.tag,
            has_terminal: terminal.is_some(),
            readers: Readers::default(),
            kills_children_on_exit: request.sweep,
            state: Mutex::new(State { cgroup: Some(spawned.cgroup), terminal, ended_at: None }),
            input: Stdin { pipe: input, ..Stdin::default() }.into(),
            exited: CancellationToken::new(),
            signalled: CancellationToken::new(),
            cutoff: CancellationToken::new(),
        };
        Ok((Arc::new(command), sources))
    }

    /// Returns how the command ended, and the pipes that its children still hold open.
    async fn supervise(
        &self,
        sources: Vec<Source>,
        exit: oneshot::Receiver<WaitStatus>,
        deadline: Option<Instant>,
    ) -> (End, Vec<Arc<Pipe>>) {
        let oom_kills_before = oom_kills();
        let mut why = None;
        let exit = async {
            tokio::pin!(exit);
            let status = tokio::select! {
                status = &mut exit => status,
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {
                    why = Some("its timeout passed");
                    // This fails only if root in the guest has removed the cgroup.
                    let _ = self.send(Signal::KILL);
                    exit.await
                }
            };
            self.exited.cancel();
            if self.kills_children_on_exit {
                let _ = self.kill_cgroup();
            }
            status.expect("the reaper outlives every command")
        };
        let pumps = join_all(sources.into_iter().map(|source| self.pump(source)));
        let (status, still_open) = tokio::select! {
            done = async { tokio::join!(exit, pumps) } => done,
            never = self.cut_off_in_time() => match never {},
        };
        let killed_by_others = status.signaled() && !self.signalled.is_cancelled();
        if killed_by_others && oom_kills() > oom_kills_before {
            why = Some("the sandbox ran out of memory");
        }
        (End::new(status, why), still_open.into_iter().flatten().collect())
    }

    async fn cut_off_in_time(&self) -> std::convert::Infallible {
        self.exited.cancelled().await;
        if !self.has_terminal {
            let _ = timeout(MAX_LINGER, self.signalled.cancelled()).await;
        }
        self.cutoff.cancel();
        std::future::pending().await
    }

    /// Hands one stream to the readers. When the slowest lags, the pipe fills and the command
    /// waits: nothing is dropped, and nothing piles up. Returns the pipe if it is still open.
    async fn pump(&self, (pipe, stream): Source) -> Option<Arc<Pipe>> {
        loop {
            let quiet = async {
                self.exited.cancelled().await;
                sleep(QUIET).await;
            };
            let chunk = tokio::select! {
                biased;
                () = self.cutoff.cancelled() => break,
                chunk = pipe.read() => chunk.ok().filter(|chunk| !chunk.is_empty())?,
                () = quiet => break,
            };
            self.readers.broadcast(stream, &chunk, &self.cutoff).await;
        }
        let mut drained = 0;
        while drained < PIPE_MAX_BYTES
            && let Ok(chunk) = pipe.read_now()
        {
            if chunk.is_empty() {
                return None;
            }
            drained += chunk.len();
            self.readers.broadcast(stream, &chunk, &self.cutoff).await;
        }
        // A terminal hangs up when its command ends.
        (!self.has_terminal).then_some(pipe)
    }

    async fn finish(&self, end: End, still_open: Vec<Arc<Pipe>>) {
        {
            let mut state = self.state.lock();
            (state.terminal, state.ended_at) = (None, Some(Instant::now()));
        }
        let exit = UnseenExit { pid: self.pid, exit_code: end.exit_code };
        if !self.readers.finish(end) {
            // Only the daemon's record depends on this.
            let _ = report(exit);
        }
        // Let the readers send the last frame first, since removing a cgroup is slow.
        tokio::task::yield_now().await;
        let remove_cgroup = async {
            join_all(still_open.iter().map(|pipe| pipe.discard_all())).await;
            self.state.lock().cgroup = None;
        };
        tokio::join!(remove_cgroup, async { self.input.lock().await.pipe = None });
    }

    pub fn ended_at(&self) -> Option<Instant> {
        self.state.lock().ended_at
    }

    /// Whether it runs, or has left children that hold its output open.
    pub fn has_processes(&self) -> bool {
        self.state.lock().cgroup.is_some()
    }

    fn terminal(&self) -> Option<Arc<Pipe>> {
        self.state.lock().terminal.clone()
    }

    fn kill_cgroup(&self) -> io::Result<()> {
        self.state.lock().cgroup.as_ref().map_or(Ok(()), Cgroup::kill)
    }

    /// SIGKILL goes to the whole cgroup, and returns once the pid is gone. SIGTERM goes to the one
    /// process, which may want to stop its children in its own way.
    pub async fn signal(&self, signal: Signal) -> Result<(), Error> {
        self.send(signal).map_err(|error| Error::io(format!("signalling {}", self.pid), error))?;
        if signal == Signal::KILL {
            // A process that is stuck in the kernel dies only when its system call returns.
            let _ = timeout(KILL_WAIT, self.exited.cancelled()).await;
        }
        Ok(())
    }

    fn send(&self, signal: Signal) -> io::Result<()> {
        self.signalled.cancel();
        if !self.exited.is_cancelled()
            && let Some(pid) = Pid::from_raw(self.outer_pid.cast_signed())
        {
            // The process may have been reaped a moment ago.
            let _ = kill_process(pid, signal);
        }
        if signal == Signal::KILL { self.kill_cgroup() } else { Ok(()) }
    }

    pub async fn write(&self, SendInput { input, id }: SendInput) -> Result<(), Error> {
        let bytes = match (input, self.has_terminal) {
            (Input::Stdin(bytes), false) | (Input::Pty(bytes), true) => bytes.0,
            (Input::Stdin(_), true) => return Err(self.refuse("has a terminal; send PTY input")),
            (Input::Pty(_), false) => return Err(self.refuse("has no terminal; send to its stdin")),
        };
        let mut stdin = self.input.lock().await;
        if id.is_some_and(|id| stdin.written.contains(&id)) {
            return Ok(());
        }
        let closed = || self.refuse("has no open stdin; start it with stdin enabled");
        let written = stdin.pipe.as_ref().ok_or_else(closed)?.write_all(&bytes).await;
        written.map_err(|error| self.refuse(&format!("takes no more input: {error}")))?;
        if let Some(id) = id {
            stdin.written.truncate(REMEMBERED_INPUTS - 1);
            stdin.written.push_front(id);
        }
        Ok(())
    }

    pub async fn close_stdin(&self) -> Result<(), Error> {
        if self.has_terminal {
            return Err(self.refuse("has a terminal; send Ctrl+D (0x04) to end its input"));
        }
        self.input.lock().await.pipe = None;
        Ok(())
    }

    pub fn resize(&self, size: Winsize) -> Result<(), Error> {
        let terminal = self.terminal().ok_or_else(|| self.refuse("has no terminal"))?;
        terminal.resize(size).map_err(|error| Error::io("resizing the terminal", error))
    }

    fn refuse(&self, why: &str) -> Error {
        Error::new(Code::FailedPrecondition, format!("process {} {why}", self.pid))
    }
}

fn report(exit: UnseenExit) -> io::Result<usize> {
    let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::UNSPECIFIED, 0))?;
    socket.set_nonblocking(true)?;
    socket.send_to(&serde_json::to_vec(&exit)?, UNSEEN_EXITS)
}
