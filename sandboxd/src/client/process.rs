//! A command in a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::frame;
use reqwest::{StatusCode, header};
use rustix::process::Signal;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::bytes::BytesMut;
use tokio_util::codec::LengthDelimitedCodec;

use super::{Guest, MAX_MESSAGE_BYTES, Refusal, ask, messages, open, text};

const SERVICE: &str = "process.Process";
const KILL_PATIENCE: Duration = Duration::from_secs(30);
const INPUT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Default)]
pub struct Spawn {
    pub words: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub stdin: bool,
    pub terminal: Option<Size>,
    pub timeout: Option<Duration>,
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

pub enum Event {
    /// Or a terminal's output.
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

/// All that goes to a process.
#[derive(Clone)]
pub struct Input {
    guest: Guest,
    pid: u64,
    is_terminal: bool,
}

impl Guest {
    pub async fn spawn(&self, spawn: Spawn) -> Result<Process> {
        let (cmd, args) = spawn.words.split_first().context("the command is empty")?;
        let message = json!({
            "process": {"cmd": cmd, "args": args, "envs": spawn.env, "cwd": spawn.cwd},
            "stdin": spawn.stdin,
            "pty": spawn.terminal.map(|size| json!({"size": size})),
        });
        let mut request = (self.rpc(SERVICE, "Start"))
            .header(header::CONTENT_TYPE, frame::CONTENT_TYPE)
            .body(frame::encode(frame::MESSAGE, message.to_string().as_bytes()));
        if let Some(timeout) = spawn.timeout {
            request = request.header("connect-timeout-ms", timeout.as_millis().to_string());
        }
        let codec = LengthDelimitedCodec::builder()
            .length_field_offset(1)
            .length_adjustment(frame::HEADER_BYTES.cast_signed())
            .num_skip(0)
            .max_frame_length(MAX_MESSAGE_BYTES)
            .new_codec();
        let mut process = Process {
            frames: messages(open(request).await?, codec).boxed(),
            input: Input { guest: self.clone(), pid: 0, is_terminal: spawn.terminal.is_some() },
        };
        let first = process.message().await?.context("the command timed out as it started")?;
        process.input.pid = first["start"]["pid"].as_u64().context("the sandbox named no pid")?;
        Ok(process)
    }
}

impl Process {
    /// None at the timeout.
    async fn message(&mut self) -> Result<Option<Value>> {
        let frame = self.frames.try_next().await.context("the command's stream broke off")?;
        let frame = frame.context("the stream ended before the command did")?;
        let message: Value = serde_json::from_slice(&frame[frame::HEADER_BYTES..])
            .context("the sandbox sent a malformed message")?;
        let error = &message["error"];
        match error["code"].as_str() {
            None => Ok(Some(message["event"].clone())),
            Some("deadline_exceeded") => Ok(None),
            Some(_) => bail!(Refusal::new(StatusCode::BAD_GATEWAY, text(&error["message"]))),
        }
    }

    /// Nothing follows `End` or `TimedOut`.
    pub async fn next(&mut self) -> Result<Event> {
        while let Some(event) = self.message().await? {
            let (data, end) = (&event["data"], &event["end"]);
            if let Some(bytes) = data["stdout"].as_str().or(data["pty"].as_str()) {
                return Ok(Event::Stdout(BASE64_STANDARD.decode(bytes)?));
            } else if let Some(bytes) = data["stderr"].as_str() {
                return Ok(Event::Stderr(BASE64_STANDARD.decode(bytes)?));
            } else if end.is_object() {
                let error = end["error"].as_str().map(Into::into);
                return Ok(Event::End { code: exit_code(end), error });
            }
        }
        Ok(Event::TimedOut)
    }

    /// Hands on its stdout, and fails with its stderr unless it exits with 0.
    pub async fn check(
        &mut self,
        mut stdout: impl AsyncFnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut complaint = Vec::new();
        loop {
            match self.next().await? {
                Event::Stdout(bytes) => stdout(bytes).await?,
                Event::Stderr(bytes) => {
                    complaint.extend(bytes);
                    complaint.truncate(2000);
                }
                Event::End { code, error } => {
                    let complaint = String::from_utf8_lossy(&complaint);
                    ensure!(code == 0, "{} ({})", complaint.trim(), error.unwrap_or_default());
                    return Ok(());
                }
                Event::TimedOut => bail!("its timeout passed"),
            }
        }
    }
}

fn exit_code(end: &Value) -> u8 {
    let signal = match text(&end["status"]).strip_prefix("signal: ") {
        None => return end["exitCode"].as_u64().and_then(|it| it.try_into().ok()).unwrap_or(255),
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
        let is_done = |error| {
            [StatusCode::NOT_FOUND, StatusCode::BAD_REQUEST]
                .iter()
                .any(|&it| Refusal::is(error, it))
        };
        match &ask(self.guest.rpc(SERVICE, method).json(&message)).await {
            Ok(_) => Ok(true),
            Err(error) if is_done(error) => Ok(false),
            Err(error) => bail!("{error:#}"),
        }
    }

    async fn write(&self, bytes: &[u8]) -> Result<bool> {
        let name = if self.is_terminal { "pty" } else { "stdin" };
        self.call("SendInput", json!({"input": {name: BASE64_STANDARD.encode(bytes)}})).await
    }

    /// Sends all that the process takes, and then the end of its input.
    pub async fn feed(&self, mut source: impl AsyncRead + Unpin) -> Result<()> {
        let mut chunk = Vec::with_capacity(INPUT_BYTES);
        while source.read_buf(&mut chunk).await.context("reading the input")? > 0 {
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
        let _ = tokio::time::timeout(KILL_PATIENCE, kill).await;
    }

    /// To its process group, as a terminal would. envd's protocol has only two signals.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        let words = [signal.as_raw().to_string(), self.pid.to_string()];
        let kill = Spawn::script(r#"kill "-$1" "-$2" || true"#, &words);
        self.guest.as_user(Some("root")).spawn(kill).await?.check(async |_| Ok(())).await
    }
}
