//! Ties a command in a sandbox to this process's streams, terminal and signals.

use std::future::pending;
use std::io::ErrorKind;
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::stream::{self, BoxStream, StreamExt, select_all};
use rustix::process::Signal;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use sandboxd_client::{Event, Guest, Input, Process, Size, Spawn};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::print::complain;

const PASSED_ON: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::WINCH,
];
/// For a guest to take a signal.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(30);
const BROKEN_PIPE: u8 = 128 + 13;
const KILLED: u8 = 128 + 9;
/// As from `timeout`.
const TIMED_OUT: u8 = 124;

pub fn terminal_size() -> Size {
    let found = termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin()));
    let found = found.ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
    found.map_or(Size { cols: 80, rows: 24 }, |size| Size { cols: size.ws_col, rows: size.ws_row })
}

/// Returns the command's exit code.
pub async fn attach(guest: &Guest, spawn: Spawn) -> Result<u8> {
    let (reads, is_terminal, mut signals) =
        (spawn.stdin, spawn.terminal.is_some(), signals()?.peekable());
    let is_stuck = async {
        Pin::new(&mut signals).peek().await;
        sleep(SIGNAL_TIMEOUT).await;
    };
    let mut process = tokio::select! {
        process = guest.spawn(spawn) => process?,
        () = is_stuck => bail!("the sandbox does not answer"),
    };
    let (input, _raw) = (process.input.clone(), (reads && is_terminal).then(RawMode::enter));
    let feed = async {
        if reads {
            input.feed(tokio::io::stdin()).await?;
        }
        pending().await
    };
    let code = tokio::select! {
        biased;
        code = show(&mut process) => return code,
        code = feed => code,
        code = pass_on(signals.boxed(), &input, is_terminal) => code,
    };
    // It must not take a part of its input for the whole.
    input.abandon().await;
    code
}

async fn show(process: &mut Process) -> Result<u8> {
    async fn write(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> std::io::Result<()> {
        to.write_all(bytes).await?;
        to.flush().await
    }
    loop {
        let written = match process.next().await? {
            Event::Stdout(bytes) => write(tokio::io::stdout(), &bytes).await,
            Event::Stderr(bytes) => write(tokio::io::stderr(), &bytes).await,
            Event::End { code, error } => {
                // Such as the lack of memory.
                if let (KILLED, Some(error)) = (code, error) {
                    complain(&anyhow!(error));
                }
                return Ok(code);
            }
            Event::TimedOut => return Ok(TIMED_OUT),
        };
        if let Err(error) = written {
            process.input.abandon().await;
            return if error.kind() == ErrorKind::BrokenPipe {
                Ok(BROKEN_PIPE)
            } else {
                Err(error)?
            };
        }
    }
}

fn signals() -> Result<BoxStream<'static, Signal>> {
    let listen = |which: Signal| {
        let mut listener = signal(SignalKind::from_raw(which.as_raw()))?;
        Ok(stream::poll_fn(move |context| listener.poll_recv(context)).map(move |()| which))
    };
    // As under `nohup`. The mask's lowest bit is SIGHUP's.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let wanted =
        PASSED_ON.into_iter().filter(|&it| it != Signal::HUP || mask.unwrap_or(0) & 1 == 0);
    Ok(select_all(wanted.map(listen).collect::<Result<Vec<_>>>()?).boxed())
}

/// The third interrupt gives the command up, as does a guest that doesn't take a signal.
async fn pass_on(
    mut signals: BoxStream<'_, Signal>,
    input: &Input,
    is_terminal: bool,
) -> Result<u8> {
    let (mut interrupts, mut sending) = (0, JoinSet::<Result<()>>::new());
    loop {
        let signal = tokio::select! {
            Some(signal) = signals.next() => signal,
            Some(sent) = sending.join_next() => {
                sent?.context("passing a signal on")?;
                continue;
            }
        };
        interrupts += u8::from(signal == Signal::INT);
        if interrupts == 3 {
            return Ok(128 + 2);
        }
        let input = input.clone();
        let send = async move {
            match signal {
                Signal::WINCH if is_terminal => input.resize(terminal_size()).await,
                Signal::WINCH => Ok(()),
                // An interactive shell ignores SIGTERM.
                Signal::TERM if is_terminal => input.signal(linux_number(Signal::HUP)).await,
                _ => input.signal(linux_number(signal)).await,
            }
        };
        sending.spawn(async {
            Ok(timeout(SIGNAL_TIMEOUT, send).await.context("the sandbox does not answer")??)
        });
    }
}

/// The guest is Linux, whatever this machine is. Of those passed on, only these two differ.
fn linux_number(signal: Signal) -> i32 {
    match signal {
        Signal::USR1 => 10,
        Signal::USR2 => 12,
        other => other.as_raw(),
    }
}

/// While it lives, keys go to the sandbox as they are typed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // The terminal may be gone.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
