//! Supervises one command, from its start to its last byte of output.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join_all};
use futures_util::stream::{self, BoxStream, StreamExt};
use guest_protocol::Level;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitStatus, kill_process};
use rustix::termios::Winsize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::cgroup::{Cgroup, oom_kills};
use super::pipe::Pipe;
use super::spawn::{Ends, Spawned, StartOptions, spawn};
use super::table::Processes;
use super::wire::{Config, End, Event, Input, Output, Payload, StartRequest};
use crate::error::{Code, Error, blocking};
use crate::journal::Journal;

/// How many chunks a reader may lag before the command has to wait for it.
const READER_LAG: usize = 4;
/// The most that a pipe can hold, and so the most that a dead process can have left in one.
const PIPE_MAX_BYTES: usize = 1 << 20;
const KILL_WAIT: Duration = Duration::from_secs(5);

pub struct Command {
    pub pid: u32,
    pub config: Config,
    pub tag: Option<String>,
    kills_children_on_exit: bool,
    state: Mutex<State>,
    /// Held for the length of a write, so that inputs don't interleave.
    input: tokio::sync::Mutex<Option<Arc<Pipe>>>,
    exited: CancellationToken,
    signalled: CancellationToken,
}

enum State {
    Live { cgroup: Cgroup, terminal: Option<Arc<Pipe>>, readers: Vec<Reader> },
    Ended { end: Bytes, at: Instant },
}

/// One client's queue of frames. A frame holds a credit until it is read, which bounds the queue.
#[derive(Clone)]
struct Reader {
    queue: mpsc::UnboundedSender<(Bytes, Option<OwnedSemaphorePermit>)>,
    credits: Arc<Semaphore>,
}

impl Reader {
    fn push(&self, frame: Bytes, credit: Option<OwnedSemaphorePermit>) {
        // A client may hang up at any time.
        let _ = self.queue.send((frame, credit));
    }
}

pub type Frames = BoxStream<'static, Bytes>;

type Source = (Arc<Pipe>, fn(Payload) -> Output);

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
        let exit = hold.watch(spawned.pid);

        let (pid, line) = (spawned.pid.to_string(), request.process.line());
        let fields = [("pid", &*pid), ("user", &spawned.user), ("command", &line)];
        journal.record(Level::Info, format!("process {pid} started"), &fields);
        let (command, sources) =
            Self::new(spawned, request).map_err(|error| Error::io("watching the output", error))?;
        let reader = command.subscribe();
        processes.insert(command.clone());

        tokio::spawn(async move {
            let end = command.supervise(sources, exit, deadline).await;
            let level = if end.exit_code == 0 { Level::Info } else { Level::Warn };
            let how = end.error.as_ref().unwrap_or(&end.status);
            journal.record(level, format!("process {pid} ended: {how}"), &[("pid", &pid)]);
            command.finish(end).await;
        });
        Ok(reader)
    }

    fn new(spawned: Spawned, request: StartRequest) -> io::Result<(Arc<Self>, Vec<Source>)> {
        let open = |fd| Pipe::new(fd).map(Arc::new);
        let (input, terminal, sources): (_, _, Vec<Source>) = match spawned.stdio {
            Ends::Pipes { stdin, stdout, stderr } => (
                stdin.map(open).transpose()?,
                None,
                vec![(open(stdout)?, Output::Stdout), (open(stderr)?, Output::Stderr)],
            ),
            Ends::Terminal(fd) => {
                let terminal = open(fd)?;
                (Some(terminal.clone()), Some(terminal.clone()), vec![(terminal, Output::Pty)])
            }
        };
        let command = Self {
            pid: spawned.pid,
            config: request.process,
            tag: request.tag,
            kills_children_on_exit: request.sweep,
            state: Mutex::new(State::Live {
                cgroup: spawned.cgroup,
                terminal,
                readers: Vec::new(),
            }),
            input: input.into(),
            exited: CancellationToken::new(),
            signalled: CancellationToken::new(),
        };
        Ok((Arc::new(command), sources))
    }

    async fn supervise(
        &self,
        sources: Vec<Source>,
        exit: oneshot::Receiver<WaitStatus>,
        deadline: Option<Instant>,
    ) -> End {
        let oom_kills_before = oom_kills();
        let life = async {
            let exit = async {
                let status = exit.await.expect("the reaper outlives every command");
                self.exited.cancel();
                if let (true, State::Live { cgroup, .. }) =
                    (self.kills_children_on_exit, &*self.state.lock())
                {
                    // This fails only if root in the guest has removed the cgroup.
                    let _ = cgroup.kill();
                }
                status
            };
            tokio::join!(exit, join_all(sources.into_iter().map(|source| self.pump(source)))).0
        };
        tokio::pin!(life);
        let mut why = None;
        let status = tokio::select! {
            status = &mut life => status,
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {
                why = Some("its timeout passed");
                // This fails only if root in the guest has removed the cgroup.
                let _ = self.send(Signal::KILL);
                life.await
            }
        };
        let killed_by_others = status.signaled() && !self.signalled.is_cancelled();
        if killed_by_others && oom_kills() > oom_kills_before {
            why = Some("the sandbox ran out of memory");
        }
        End::new(status, why)
    }

    /// Hands one stream to the readers. When the slowest lags, the pipe fills and the command
    /// waits: nothing is dropped, and nothing piles up.
    async fn pump(&self, (pipe, wrap): Source) {
        let emit = |chunk| self.broadcast(Event::Data(wrap(Payload(chunk))).frame());
        let mut output_cutoff = std::pin::pin!(self.output_cutoff());
        loop {
            tokio::select! {
                biased;
                () = &mut output_cutoff => break,
                chunk = pipe.read() => match chunk {
                    Ok(chunk) if !chunk.is_empty() => emit(chunk).await,
                    _ => return,
                },
            }
        }
        let mut drained = 0;
        while drained < PIPE_MAX_BYTES
            && let Ok(chunk) = pipe.read_now()
            && !chunk.is_empty()
        {
            drained += chunk.len();
            emit(chunk).await;
        }
    }

    /// Resolves when the agent should stop waiting for children that still hold the output open.
    /// That is once the command has exited, if it had a terminal or was signalled.
    async fn output_cutoff(&self) {
        self.exited.cancelled().await;
        if self.terminal().is_none() {
            self.signalled.cancelled().await;
        }
    }

    async fn broadcast(&self, frame: Bytes) {
        let readers = match &mut *self.state.lock() {
            State::Live { readers, .. } => {
                readers.retain(|reader| !reader.queue.is_closed());
                readers.clone()
            }
            State::Ended { .. } => return,
        };
        for reader in readers {
            // After the cutoff, frames need no credit. The remaining output is bounded, and a
            // stalled reader must not delay the command's end.
            let credit = tokio::select! {
                biased;
                credit = reader.credits.clone().acquire_owned() => credit.ok(),
                () = self.output_cutoff() => None,
            };
            reader.push(frame.clone(), credit);
        }
    }

    async fn finish(&self, end: End) {
        let end = Event::End(end).frame();
        let ended = State::Ended { end: end.clone(), at: Instant::now() };
        let before = std::mem::replace(&mut *self.state.lock(), ended);
        if let State::Live { readers, cgroup, .. } = before {
            readers.into_iter().for_each(|reader| reader.push(end.clone(), None));
            // Let the readers send the last frame first, since removing a cgroup is slow.
            tokio::task::yield_now().await;
            drop(cgroup);
        }
        *self.input.lock().await = None;
    }

    /// Returns a stream that has a `start` event, and then the command's events from now on.
    pub fn subscribe(&self) -> Frames {
        let (queue, mut frames) = mpsc::unbounded_channel();
        let reader = Reader { queue, credits: Semaphore::new(READER_LAG).into() };
        reader.push(Event::Start { pid: self.pid }.frame(), None);
        match &mut *self.state.lock() {
            State::Live { readers, .. } => {
                readers.retain(|reader| !reader.queue.is_closed());
                readers.push(reader);
            }
            State::Ended { end, .. } => reader.push(end.clone(), None),
        }
        stream::poll_fn(move |context| frames.poll_recv(context)).map(|(frame, _)| frame).boxed()
    }

    pub fn ended_at(&self) -> Option<Instant> {
        match *self.state.lock() {
            State::Live { .. } => None,
            State::Ended { at, .. } => Some(at),
        }
    }

    fn terminal(&self) -> Option<Arc<Pipe>> {
        match &*self.state.lock() {
            State::Live { terminal, .. } => terminal.clone(),
            State::Ended { .. } => None,
        }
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
            && let Some(pid) = Pid::from_raw(self.pid.cast_signed())
        {
            // The process may have been reaped a moment ago.
            let _ = kill_process(pid, signal);
        }
        match &*self.state.lock() {
            State::Live { cgroup, .. } if signal == Signal::KILL => cgroup.kill(),
            _ => Ok(()),
        }
    }

    pub async fn write(&self, input: Input) -> Result<(), Error> {
        let bytes = match (input, self.terminal()) {
            (Input::Stdin(bytes), None) | (Input::Pty(bytes), Some(_)) => bytes.0,
            (Input::Stdin(_), Some(_)) => return Err(self.refuse("has a terminal; send PTY input")),
            (Input::Pty(_), None) => return Err(self.refuse("has no terminal; send to its stdin")),
        };
        let input = self.input.lock().await;
        let closed = || self.refuse("has no open stdin; start it with stdin enabled");
        let written = input.as_ref().ok_or_else(closed)?.write_all(&bytes).await;
        written.map_err(|error| self.refuse(&format!("takes no more input: {error}")))
    }

    pub async fn close_stdin(&self) -> Result<(), Error> {
        if self.terminal().is_some() {
            return Err(self.refuse("has a terminal; send Ctrl+D (0x04) to end its input"));
        }
        *self.input.lock().await = None;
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
