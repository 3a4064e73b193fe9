//! What each tool of `tools.json` does.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use reqwest::{Method, StatusCode};
use rmcp::model::{ContentBlock, JsonObject};
use sandboxd_api::{NewPreview, NewSnapshot};
use sandboxd_client::{Event, Guest, INTERPRETER_PORT, Spawn, messages, open};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::codec::LinesCodec;
use tokio_util::sync::CancellationToken;

use super::content::{Capture, MAX_IMAGES, clip, image_of_base64};
use super::files::{edit_file, read_file, share_file};
use super::{TOOLS, browser};

const MAX_LINE_BYTES: usize = 32 << 20;
const PORT_CLOSED: &str = "the port is not open";
/// A server that has taken the connection and says nothing for this long is there.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a call may take beyond its own timeout, whatever the guest does.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);
const PRELUDE: &str = include_str!("../../../../sdk-python/src/sandboxd/langchain/shell_state.sh");
const SHELL_STATE: &str = "/var/tmp/.sandboxd-shell-$UID";
const NO_OUTPUT: &str = "[no output]";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Shell { command: String, timeout: u32 },
    Python { code: String, timeout: u32 },
    ReadFile { path: String, start_line: usize },
    WriteFile { path: String, content: String },
    EditFile { path: String, old_text: String, new_text: String, replace_all: bool },
    ShareFile { path: String, minutes: u32 },
    PreviewUrl { port: u16, minutes: u32 },
    Browser(browser::Request),
    Checkpoint { name: String },
    RollBack { name: String },
}

impl Call {
    /// The schema has the defaults and the bounds.
    pub fn parse(name: &str, mut arguments: JsonObject) -> Result<Self> {
        let tool = TOOLS.iter().find(|tool| tool.name == name);
        let schema = &tool.with_context(|| format!("there is no tool '{name}'"))?.input_schema;
        for (key, field) in schema["properties"].as_object().into_iter().flatten() {
            if let Some(default) = field.get("default") {
                arguments.entry(key).or_insert(default.clone());
            }
            if let Some(number) = arguments.get(key).and_then(Value::as_i64) {
                let (least, most) = (field["minimum"].as_i64(), field["maximum"].as_i64());
                let allowed =
                    number.clamp(least.unwrap_or(number.min(0)), most.unwrap_or(i64::MAX));
                ensure!(
                    number == allowed,
                    "the arguments are invalid: {key} can't go past {allowed}"
                );
            }
        }
        serde_path_to_error::deserialize(json!({name: arguments}))
            .context("the arguments are invalid")
    }

    pub fn seconds(&self) -> u32 {
        match *self {
            Self::Shell { timeout, .. } | Self::Python { timeout, .. } => timeout,
            _ => 0,
        }
    }

    pub async fn run(
        self,
        guest: &Guest,
        checkpoints: &str,
        cancelled: &CancellationToken,
    ) -> Result<Vec<ContentBlock>> {
        let limit = Duration::from_secs(self.seconds().into());
        let (client, id) = (&guest.client, &*guest.id);
        let is_shell = matches!(self, Self::Shell { .. });
        let work = async {
            let words = match self {
                Self::Shell { command, .. } => shell(guest, command, limit, cancelled).await?,
                Self::Python { code, .. } => return python(guest, code, limit).await,
                Self::ReadFile { path, start_line } => {
                    return Ok(vec![read_file(guest, &path, start_line).await?]);
                }
                Self::WriteFile { path, content } => {
                    let size = content.len();
                    guest.write(&path, content).await?;
                    format!("Wrote {size} bytes to {path}.")
                }
                Self::EditFile { path, old_text, new_text, replace_all } => {
                    edit_file(guest, &path, &old_text, &new_text, replace_all).await?
                }
                Self::ShareFile { path, minutes } => share_file(guest, &path, minutes).await?,
                Self::PreviewUrl { port, minutes } => preview_url(guest, port, minutes).await?,
                Self::Browser(request) => return Ok(vec![browser::run(guest, request).await?]),
                Self::Checkpoint { name } => {
                    let new = NewSnapshot {
                        name: Some(format!("{checkpoints}:{name}")),
                        ..NewSnapshot::default()
                    };
                    client.snapshot(id, &new).await?;
                    format!("Saved the checkpoint '{name}'.")
                }
                Self::RollBack { name } => {
                    match client.roll_back(id, format!("{checkpoints}:{name}")).await {
                        Err(error) if error.is(StatusCode::NOT_FOUND) => {
                            bail!("there is no checkpoint '{name}'; `checkpoint` saves one")
                        }
                        done => done?,
                    };
                    format!("The sandbox is back at the checkpoint '{name}'.")
                }
            };
            Ok(vec![ContentBlock::text(words)])
        };
        tokio::select! {
            done = timeout(limit + CALL_TIMEOUT, work) => done.context("the sandbox gave no answer")?,
            // A command has to be killed. For the rest, hanging up is enough.
            () = cancelled.cancelled(), if !is_shell => bail!("it was cancelled"),
        }
    }
}

async fn shell(
    guest: &Guest,
    command: String,
    limit: Duration,
    cancelled: &CancellationToken,
) -> Result<String> {
    let quoted = shlex::try_quote(&command).context("the command holds a NUL character")?;
    let script = format!(
        r#"__state={SHELL_STATE}; eval "$__prelude"; eval {quoted}; {{ __save_state; }} 2>/dev/null"#
    );
    let (words, env) =
        (vec!["/bin/bash".into(), "-lc".into(), script], [("__prelude".into(), PRELUDE.into())]);
    let spawn = Spawn { words, env: env.into(), timeout: Some(limit), ..Spawn::default() };
    let mut process = guest.spawn(spawn).await?;
    let mut output = Capture::default();
    loop {
        let Some(event) = cancelled.run_until_cancelled(process.next()).await else {
            process.input.abandon().await;
            bail!("it was cancelled");
        };
        match event? {
            Event::Stdout(bytes) | Event::Stderr(bytes) => output.add(bytes),
            Event::End { error, .. } => {
                let ending = error.map(|error| format!("\n[{}]", clip(&error))).unwrap_or_default();
                let all = output.text().trim_end_matches('\n').to_owned() + &ending;
                return Ok(
                    if all.is_empty() { NO_OUTPUT } else { all.trim_start_matches('\n') }.into()
                );
            }
            Event::TimedOut => {
                let advice = "Give it a longer timeout, or run it as `(commands) > log 2>&1 &`.";
                return Err(after(
                    &output,
                    &format!("[Killed after {} s. {advice}]", limit.as_secs()),
                ));
            }
        }
    }
}

fn after(output: &Capture, note: &str) -> anyhow::Error {
    anyhow!("{}", format!("{}\n{note}", output.text()).trim_start())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CellEvent {
    r#type: String,
    text: Option<String>,
    png: Option<String>,
    jpeg: Option<String>,
    name: String,
    value: String,
    traceback: String,
}

async fn python(guest: &Guest, code: String, limit: Duration) -> Result<Vec<ContentBlock>> {
    let request = guest.request(Method::POST, INTERPRETER_PORT, &["execute"]);
    let reply = open(request.json(&json!({"code": code, "as_default_user": true}))).await.map_err(
        |error| match error.to_string().contains(PORT_CLOSED) {
            true => anyhow!("this sandbox has no Python kernel; run Python in the shell"),
            false => error.into(),
        },
    )?;
    let mut lines = messages(reply, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let (mut output, mut images, mut count, mut has_failed) =
        (Capture::default(), vec![], 0, false);
    let gather = async {
        loop {
            let line = lines.try_next().await?.context("the stream ended before the cell did")?;
            let event: CellEvent = serde_json::from_str(&line)?;
            match (&*event.r#type, event.png.or(event.jpeg)) {
                ("stdout" | "stderr", _) => output.add(event.text.unwrap_or_default()),
                ("result", None) => output.add(event.text.unwrap_or_default() + "\n"),
                ("result", Some(picture)) => {
                    images.extend((count < MAX_IMAGES).then(|| image_of_base64(&picture)));
                    count += 1;
                }
                ("error", _) => {
                    has_failed = true;
                    output.add(match event.traceback.is_empty() {
                        true => format!("{}: {}", event.name, event.value),
                        false => event.traceback,
                    });
                }
                ("end_of_execution", _) => return anyhow::Ok(()),
                _ => {}
            }
        }
    };
    let Ok(gathered) = timeout(limit, gather).await else {
        let advice = "Variables remain. Give it a longer timeout.";
        return Err(after(
            &output,
            &format!("[Interrupted after {} s. {advice}]", limit.as_secs()),
        ));
    };
    gathered?;
    ensure!(!has_failed, "{}", output.text());
    if count > MAX_IMAGES {
        output.add(format!("[Only {MAX_IMAGES} of {count} images are shown.]"));
    }
    match output.text().trim_end_matches('\n') {
        "" if !images.is_empty() => {}
        words => {
            images.insert(0, ContentBlock::text(if words.is_empty() { NO_OUTPUT } else { words }))
        }
    }
    Ok(images)
}

async fn preview_url(guest: &Guest, port: u16, minutes: u32) -> Result<String> {
    let new = NewPreview { port, ttl_seconds: Some(minutes * 60) };
    let link = guest.client.preview(&guest.id, &new).await?;
    let probe = timeout(PROBE_TIMEOUT, open(guest.request(Method::OPTIONS, port, &[]))).await;
    let is_closed = matches!(probe, Ok(Err(error)) if error.to_string().contains(PORT_CLOSED));
    let note =
        if is_closed { format!("\n[Nothing listens on port {port} yet.]") } else { String::new() };
    Ok(link.url + &note)
}
