//! Runs a script through envd, by the same path as a user's command.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BytesMut};
use data_encoding::BASE64;
use guest_protocol::{ENVD_PORT, TOKEN_HEADER, frame};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, header};
use sandboxd_store::SandboxRecord;
use serde_json::{Value, json};

use crate::control::{Control, read, whole};
use crate::link::Link;
use crate::text::{MAX_LINE_BYTES, colored, printable};

const MAX_FRAME_BYTES: usize = 4 << 20;

/// Takes each line of output, with its colours.
pub type OnLine<'a> = &'a (dyn Fn(&str) + Sync);

#[derive(Clone, Copy, Debug)]
pub struct Script<'a> {
    /// The command line, up to the text.
    pub shell: &'a [&'a str],
    pub text: &'a str,
    /// Whether what it leaves running is killed when it exits.
    pub sweep: bool,
    /// Who runs it and where, if not as the guest's identity says.
    pub user: Option<&'a str>,
    pub workdir: Option<&'a str>,
    /// Variables beyond those of the guest's identity.
    pub env: &'a BTreeMap<String, String>,
}

impl<'a> Script<'a> {
    /// As E2B's clients run one.
    pub fn bash(text: &'a str) -> Self {
        static NO_VARIABLES: BTreeMap<String, String> = BTreeMap::new();
        let shell = &["/bin/bash", "-l", "-c"];
        Self { shell, text, sweep: false, user: None, workdir: None, env: &NO_VARIABLES }
    }

    /// One of our own, which any image's shell can run.
    pub(crate) fn as_root(text: &'a str) -> Self {
        Self { shell: &["/bin/sh", "-c"], user: Some("0"), workdir: Some("/"), ..Self::bash(text) }
    }
}

/// Runs scripts in a guest whose token we know. They get the user, the folder and the variables of
/// the guest's identity.
#[derive(Debug)]
pub struct Session {
    pub link: Link,
    pub token: String,
}

impl Session {
    /// For a guest that belongs to a sandbox.
    pub fn of(link: Link, record: &SandboxRecord) -> Self {
        Self { link, token: record.access_token.clone().unwrap_or_default() }
    }

    pub async fn run(&self, script: Script<'_>, on_line: OnLine<'_>) -> Result<()> {
        self.start(script).await?.finish(on_line).await
    }

    /// The content of a file, as the guest sends it.
    pub async fn download(&self, path: &str) -> Result<Incoming> {
        let query = serde_urlencoded::to_string([("path", path)])?;
        let request = Request::get(format!("/files?{query}")).header(TOKEN_HEADER, &self.token);
        Control::connect_to(&self.link, ENVD_PORT).await?.open(request, whole(Vec::new())).await
    }

    pub async fn read(&self, path: &str, max_bytes: usize) -> Result<Vec<u8>> {
        read(self.download(path).await?, max_bytes).await
    }

    pub async fn start(&self, script: Script<'_>) -> Result<Running> {
        let arguments = [&script.shell[1..], &[script.text]].concat();
        let message = json!({
            "process": {
                "cmd": script.shell[0],
                "args": arguments,
                "cwd": script.workdir,
                "envs": script.env,
            },
            "stdin": false,
            "sweep": script.sweep,
            "hideEnvs": true,
        });
        let body = whole(frame::encode(frame::MESSAGE, message.to_string().as_bytes()));
        let mut request = Request::post("/process.Process/Start")
            .header(header::CONTENT_TYPE, frame::CONTENT_TYPE)
            .header(TOKEN_HEADER, &self.token);
        if let Some(user) = script.user {
            let credentials = BASE64.encode(format!("{user}:").as_bytes());
            request = request.header(header::AUTHORIZATION, format!("Basic {credentials}"));
        }
        let body = Control::connect_to(&self.link, ENVD_PORT).await?.open(request, body).await?;
        let mut running = Running { body, buffer: BytesMut::new() };
        running.event().await?;
        Ok(running)
    }
}

/// If this is dropped, the script runs on.
#[derive(Debug)]
pub struct Running {
    body: Incoming,
    buffer: BytesMut,
}

impl Running {
    /// Fails unless it exits with 0.
    pub async fn finish(mut self, on_line: OnLine<'_>) -> Result<()> {
        let mut streams = [("stdout", Lines::default()), ("stderr", Lines::default())];
        loop {
            let event = self.event().await?;
            for (name, lines) in &mut streams {
                if let Some(data) = event["data"][*name].as_str() {
                    lines.add(&BASE64.decode(data.as_bytes())?, on_line);
                }
            }
            if let Some(end) = event.get("end") {
                streams.iter_mut().for_each(|(_, lines)| lines.add(b"\n", on_line));
                ensure!(end["exitCode"] == 0, "{}", text(&end["error"]));
                return Ok(());
            }
        }
    }

    async fn event(&mut self) -> Result<Value> {
        loop {
            if let Some((flag, length)) = frame::header(&self.buffer) {
                ensure!(
                    length <= MAX_FRAME_BYTES,
                    "the guest's agent sent a frame of {length} bytes"
                );
                if self.buffer.len() >= frame::HEADER_BYTES + length {
                    self.buffer.advance(frame::HEADER_BYTES);
                    let message: Value = serde_json::from_slice(&self.buffer.split_to(length))?;
                    if flag == frame::END_OF_STREAM {
                        bail!(
                            "command failed: {}: {}",
                            text(&message["error"]["code"]),
                            text(&message["error"]["message"])
                        );
                    }
                    return Ok(message["event"].clone());
                }
            }
            let next = self
                .body
                .frame()
                .await
                .ok_or_else(|| anyhow!("it ended early"))
                .and_then(|next| Ok(next?));
            self.buffer.extend(next.context("the command's stream broke off")?.into_data());
        }
    }
}

fn text(value: &Value) -> String {
    printable(value.as_str().unwrap_or_default().as_bytes())
}

/// The line that has not ended yet. A progress bar ends each of its states with a carriage return.
#[derive(Default)]
struct Lines(Vec<u8>);

impl Lines {
    fn add(&mut self, bytes: &[u8], on_line: OnLine) {
        for &byte in bytes {
            let is_end = matches!(byte, b'\n' | b'\r');
            self.0.extend((!is_end).then_some(byte));
            if (is_end && !self.0.is_empty()) || self.0.len() == MAX_LINE_BYTES {
                on_line(&colored(&std::mem::take(&mut self.0)));
            }
        }
    }
}
