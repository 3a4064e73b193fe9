//! Ties a command in a sandbox to this process's streams, terminal and signals.

use std::future::pending;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::stream::{self, BoxStream, StreamExt, select_all};
use rustix::process::Signal;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::client::{Event, Guest, Input, Process, Size, Spawn};
use crate::commands::print::complain;

const PASSED_ON: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::WINCH,
];
const KILL_PATIENCE: Duration = Duration::from_secs(10);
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
    let (reads, is_terminal, signals) = (spawn.stdin, spawn.terminal.is_some(), signals()?);
    let mut process = guest.spawn(spawn).await?;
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
        code = pass_on(signals, &input, is_terminal) => code,
    };
    // It must not take a part of its input for the whole. It may be out of reach.
    let _ = timeout(KILL_PATIENCE, input.kill()).await;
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
            process.input.kill().await?;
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
    Ok(select_all(PASSED_ON.into_iter().map(listen).collect::<Result<Vec<_>>>()?).boxed())
}

/// A guest may not answer, so the signals that follow don't wait for it, and the third
/// interrupt gives the command up.
async fn pass_on(
    mut signals: BoxStream<'_, Signal>,
    input: &Input,
    is_terminal: bool,
) -> Result<u8> {
    let mut interrupts = 0;
    while let Some(signal) = signals.next().await {
        interrupts += u8::from(signal == Signal::INT);
        if interrupts == 3 {
            return Ok(128 + 2);
        }
        let input = input.clone();
        tokio::spawn(async move {
            let sent = match signal {
                Signal::WINCH if is_terminal => input.resize(terminal_size()).await,
                Signal::WINCH => Ok(()),
                // An interactive shell ignores SIGTERM.
                Signal::TERM if is_terminal => input.signal(Signal::HUP).await,
                _ => input.signal(signal).await,
            };
            sent.unwrap_or_else(|error| complain(&error.context("passing a signal on")));
        });
    }
    pending().await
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
