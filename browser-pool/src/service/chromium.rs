//! Starts Chromium, and carries messages over its pipes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use command_fds::{CommandFdExt, FdMapping};
use parking_lot::Mutex;
use sandboxd_jail::browser;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Dispatcher;
use crate::install::PROGRAM;
use crate::settings::mib;

const FLAGS: &str = include_str!("flags.txt");
const BUFFER_BYTES: usize = 256 << 10;
/// How much to keep of each end of an oversized message: enough for its id and its session.
const END_BYTES: usize = 64;
const KEPT_LINES: usize = 4;
const MAX_LINE_BYTES: u64 = 400;
const STDERR_GRACE: Duration = Duration::from_millis(50);

pub struct Chromium {
    commands: pipe::Sender,
    messages: pipe::Receiver,
    errors: pipe::Receiver,
}

impl Chromium {
    pub fn start() -> Result<Self> {
        let ((its_input, commands), (messages, its_output), (errors, its_errors)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        let mut command = Command::new(PROGRAM);
        command.args(FLAGS.lines().filter(|line| line.starts_with("--")));
        command
            .arg("--remote-debugging-pipe")
            .arg(format!("--user-data-dir={}/profile", browser::TMP));
        command.env_clear().env("HOME", browser::TMP).env("LANG", "C.UTF-8");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(its_errors);
        command.fd_mappings(vec![
            FdMapping { parent_fd: its_input.into(), child_fd: 3 },
            FdMapping { parent_fd: its_output.into(), child_fd: 4 },
        ])?;
        // The watchdog reaps Chromium, like any orphan in the jail.
        command.spawn().with_context(|| format!("starting {PROGRAM}"))?;
        Ok(Self {
            commands: pipe::Sender::from_owned_fd(commands.into())?,
            messages: pipe::Receiver::from_owned_fd(messages.into())?,
            errors: pipe::Receiver::from_owned_fd(errors.into())?,
        })
    }

    /// Exchanges messages with Chromium until it exits, and then returns an error with its last
    /// output.
    pub async fn run(
        self,
        dispatcher: &std::sync::Arc<Dispatcher>,
        queue: UnboundedReceiver<String>,
    ) -> Result<Infallible> {
        let lines = Mutex::new(VecDeque::new());
        let talk = async {
            // Either way, the pipe has closed.
            let _ = tokio::try_join!(write(self.commands, queue), read(self.messages, dispatcher));
            tokio::time::sleep(STDERR_GRACE).await;
        };
        tokio::select! {
            () = talk => {}
            () = keep_last(self.errors, &lines) => {}
        }
        Err(anyhow!(
            "Chromium has ended; it last wrote: {}",
            Vec::from(lines.into_inner()).join(" | ")
        ))
    }
}

async fn write(pipe: pipe::Sender, mut queue: UnboundedReceiver<String>) -> io::Result<()> {
    let mut pipe = BufWriter::new(pipe);
    while let Some(command) = queue.recv().await {
        pipe.write_all(command.as_bytes()).await?;
        pipe.write_u8(0).await?;
        if queue.is_empty() {
            pipe.flush().await?;
        }
    }
    Ok(())
}

async fn read(pipe: pipe::Receiver, dispatcher: &std::sync::Arc<Dispatcher>) -> io::Result<()> {
    let (mut pipe, most) =
        (BufReader::with_capacity(BUFFER_BYTES, pipe), mib(dispatcher.settings.max_message_mib));
    loop {
        let mut message = Vec::new();
        if read_up_to(&mut pipe, most, &mut message).await? {
            dispatcher
                .route(|router| router.handle_browser_message(&String::from_utf8_lossy(&message)));
            continue;
        }
        let start = String::from_utf8_lossy(&message[..END_BYTES]).into_owned();
        loop {
            message = message.split_off(message.len() - END_BYTES);
            if read_up_to(&mut pipe, BUFFER_BYTES, &mut message).await? {
                break;
            }
        }
        let end = String::from_utf8_lossy(&message[message.len() - END_BYTES..]);
        dispatcher.route(|router| router.handle_oversized(&start, &end));
    }
}

/// Appends to `message`, and returns whether the message is complete.
async fn read_up_to(
    pipe: &mut BufReader<pipe::Receiver>,
    most: usize,
    message: &mut Vec<u8>,
) -> io::Result<bool> {
    let count = pipe.take(most as u64).read_until(0, message).await?;
    match message.pop_if(|last| *last == 0) {
        None if count < most => Err(io::ErrorKind::UnexpectedEof.into()),
        end => Ok(end.is_some()),
    }
}

/// Keeps the last lines of Chromium's error output. It never returns, because Chromium would block
/// on a full pipe.
async fn keep_last(pipe: pipe::Receiver, lines: &Mutex<VecDeque<String>>) {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    while let Ok(1..) = (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text =
            String::from_utf8_lossy(&std::mem::take(&mut line)).replace(char::is_control, "");
        // Chromium often complains that the jail has no D-Bus. Pages' console output may hold any
        // sandbox's secrets.
        if !text.contains("dbus") && !text.contains(":CONSOLE") {
            let mut lines = lines.lock();
            lines.push_back(text);
            if lines.len() > KEPT_LINES {
                lines.pop_front();
            }
        }
    }
    std::future::pending().await
}
