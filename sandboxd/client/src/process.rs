//! A command in a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::frame;
use reqwest::{StatusCode, header};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::bytes::BytesMut;
use tokio_util::codec::LengthDelimitedCodec;

use crate::error::{Error, Result};
use crate::guest::{Guest, ask};
use crate::http::{MAX_GUEST_BYTES, messages, open};

const SERVICE: &str = "process.Process";
const KILL_TIMEOUT: Duration = Duration::from_secs(30);
const INPUT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Spawn {
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub stdin: bool,
    pub terminal: Option<Size>,
    pub timeout: Option<Duration>,
    /// Whether it only reads files, so that it can run while the sandbox is paused.
    pub reads_only: bool,
    /// What the sandbox's history shows in place of `words`.
    pub description: Option<String>,
}

impl Spawn {
    /// `words` reach the script as `$1` and on, and so stay text.
    pub fn script<S: AsRef<str>>(script: &str, words: &[S]) -> Self {
        let all = ["/bin/sh", "-c", script, "sh"].into_iter().chain(words.iter().map(S::as_ref));
        Self { words: all.map(Into::into).collect(), ..Self::default() }
    }

    /// It exits with 127 if the program is missing, and with 126 if that can't be run.
    pub fn program<S: AsRef<str>>(words: &[S]) -> Self {
        Self::script(r#"exec "$@""#, words)
    }
}

#[derive(Debug)]
pub enum Event {
    /// A terminal's output is this too.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The code is 128 plus its number, if a signal ended it.
    End {
        code: u8,
        error: Option<String>,
    },
    TimedOut,
}

pub struct Process {
    pub input: Input,
    frames: BoxStream<'static, std::io::Result<BytesMut>>,
}

impl std::fmt::Debug for Process {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Process").field("input", &self.input).finish_non_exhaustive()
    }
}

/// Sends a process its input and its signals.
#[derive(Clone, Debug)]
pub struct Input {
    guest: Guest,
    pid: u64,
    is_terminal: bool,
}

/// One message of a process's stream.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    event: WireEvent,
    error: Option<WireError>,
}

#[derive(Default, Deserialize)]
struct WireEvent {
    start: Option<Start>,
    data: Option<Data>,
    end: Option<End>,
}

#[derive(Deserialize)]
struct WireError {
    code: String,
    #[serde(default)]
    message: String,
}

#[derive(Deserialize)]
struct Start {
    pid: u64,
}

/// Each is in base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Data {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct End {
    exit_code: Option<i64>,
    #[serde(default)]
    status: String,
    error: Option<String>,
}

fn malformed(why: &str) -> Error {
    Error::Malformed(why.into())
}

impl Guest {
    pub async fn spawn(&self, spawn: Spawn) -> Result<Process> {
        let (cmd, args) = spawn
            .words
            .split_first()
            .ok_or_else(|| Error::Invalid("the command is empty".into()))?;
        let message = json!({
            "process": {"cmd": cmd, "args": args, "envs": spawn.env, "cwd": spawn.cwd},
            "stdin": spawn.stdin,
            "description": spawn.description,
            "pty": spawn.terminal.map(|size| json!({"size": size})),
        });
        let mut request = (self.rpc(SERVICE, "Start"))
            .header(header::CONTENT_TYPE, frame::CONTENT_TYPE)
            .body(frame::encode(frame::MESSAGE, message.to_string().as_bytes()));
        if spawn.reads_only {
            request = request.header(sandboxd_api::READS_ONLY_HEADER, "true");
        }
        if let Some(timeout) = spawn.timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().to_string());
        }
        let codec = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .length_adjustment(frame::HEADER_BYTES.cast_signed())
            .num_skip(0)
            .max_frame_length(MAX_GUEST_BYTES)
            .new_codec();
        let mut process = Process {
            frames: messages(open(request).await?, codec).boxed(),
            input: Input { guest: self.clone(), pid: 0, is_terminal: spawn.terminal.is_some() },
        };
        let first = process
            .message()
            .await?
            .ok_or_else(|| Error::CommandFailed("the command timed out as it started".into()))?;
        process.input.pid = first.start.ok_or_else(|| malformed("the sandbox named no pid"))?.pid;
        Ok(process)
    }
}

impl Process {
    /// Returns None if the command's timeout has passed.
    async fn message(&mut self) -> Result<Option<WireEvent>> {
        let frame =
            self.frames.try_next().await.map_err(Error::io("the command's stream broke off"))?;
        let frame = frame.ok_or_else(|| malformed("the stream ended before the command did"))?;
        let message: Message = serde_json::from_slice(&frame[frame::HEADER_BYTES..])
            .map_err(|why| malformed(&format!("the sandbox sent a malformed message: {why}")))?;
        match message.error {
            None => Ok(Some(message.event)),
            Some(error) if error.code == "deadline_exceeded" => Ok(None),
            Some(error) => Err(Error::refused(StatusCode::BAD_GATEWAY, &error.message)),
        }
    }

    /// Nothing follows `End` or `TimedOut`.
    pub async fn next(&mut self) -> Result<Event> {
        let decode = |text| {
            BASE64_STANDARD
                .decode(text)
                .map_err(|_| malformed("the sandbox's output is not base64"))
        };
        while let Some(event) = self.message().await? {
            return match (event.data, event.end) {
                (Some(Data::Stdout(text) | Data::Pty(text)), _) => decode(text).map(Event::Stdout),
                (Some(Data::Stderr(text)), _) => decode(text).map(Event::Stderr),
                (None, Some(end)) => Ok(Event::End { code: exit_code(&end), error: end.error }),
                (None, None) => continue,
            };
        }
        Ok(Event::TimedOut)
    }

    /// Passes its stdout to a function, and fails with its stderr unless it exits with 0.
    pub async fn pipe_to<E: From<Error>>(
        &mut self,
        mut stdout: impl AsyncFnMut(Vec<u8>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut stderr = Vec::new();
        let why = loop {
            match self.next().await? {
                Event::Stdout(bytes) => stdout(bytes).await?,
                Event::Stderr(bytes) => {
                    stderr.extend(bytes);
                    stderr.truncate(2000);
                }
                Event::End { code: 0, .. } => return Ok(()),
                Event::End { error, .. } => {
                    let stderr = String::from_utf8_lossy(&stderr);
                    break format!("{} ({})", stderr.trim(), error.unwrap_or_default());
                }
                Event::TimedOut => break "its timeout passed".into(),
            }
        };
        Err(Error::CommandFailed(why).into())
    }

    /// The same, with its stdout dropped.
    pub async fn succeed(&mut self) -> Result<()> {
        self.pipe_to(async |_| Ok(())).await
    }
}

fn exit_code(end: &End) -> u8 {
    let signal = match end.status.strip_prefix("signal: ") {
        None => return end.exit_code.and_then(|it| it.try_into().ok()).unwrap_or(255),
        Some("killed") => 9,
        Some("terminated") => 15,
        Some(number) => number.parse().unwrap_or(u8::MAX),
    };
    signal.saturating_add(128)
}

impl Input {
    /// False if the process has ended, or takes no more input.
    async fn call(&self, method: &str, mut message: Value) -> Result<bool> {
        message["process"] = json!({"pid": self.pid});
        match ask::<IgnoredAny>(self.guest.rpc(SERVICE, method).json(&message)).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::BAD_REQUEST) => {
                Ok(false)
            }
            sent => sent.map(|_| true),
        }
    }

    async fn write(&self, bytes: &[u8]) -> Result<bool> {
        let name = if self.is_terminal { "pty" } else { "stdin" };
        self.call("SendInput", json!({"input": {name: BASE64_STANDARD.encode(bytes)}})).await
    }

    /// Sends all that the process takes, and then the end of its input.
    pub async fn feed(&self, mut source: impl AsyncRead + Unpin) -> Result<()> {
        let mut chunk = Vec::with_capacity(INPUT_BYTES);
        while source.read_buf(&mut chunk).await.map_err(Error::io("reading the input"))? > 0 {
            if !self.write(&chunk).await? {
                return Ok(());
            }
            chunk.clear();
        }
        match self.is_terminal {
            true => self.write(b"\x04").await.map(drop),
            false => self.call("CloseStdin", json!({})).await.map(drop),
        }
    }

    pub async fn resize(&self, size: Size) -> Result<()> {
        self.call("Update", json!({"pty": {"size": size}})).await.map(drop)
    }

    /// Kills it with all its children, unless it is out of reach.
    pub async fn abandon(&self) {
        let kill = self.call("SendSignal", json!({"signal": "SIGNAL_SIGKILL"}));
        let _ = tokio::time::timeout(KILL_TIMEOUT, kill).await;
    }

    /// Sends a signal, by Linux's number for it, to the process group, as a terminal would. It runs
    /// `kill`, because the guest's protocol has only two signals.
    pub async fn signal(&self, number: i32) -> Result<()> {
        let words = [number.to_string(), self.pid.to_string()];
        let kill = Spawn::script(r#"kill "-$1" "-$2" || true"#, &words);
        self.guest.as_user(Some("root")).spawn(kill).await?.succeed().await
    }
}
