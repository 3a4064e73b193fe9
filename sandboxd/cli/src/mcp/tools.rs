//! What each tool of `tools.json` does.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, StatusCode};
use rmcp::model::{ContentBlock, JsonObject};
use sandboxd_api::{BrowserAction, BrowserView, NewPreview, NewSnapshot, Revision};
use sandboxd_client::{Guest, open};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::content::{clip, image_of_base64};
use super::files::{edit_file, read_file, share_file};
use super::python::{PORT_CLOSED, python};
use super::shell::{resolve, shell};
use super::{TOOLS, computer, history};

/// A server that has taken the connection and says nothing for this long is there.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A search has time for this many runs that each take their whole timeout.
const BISECT_RUNS: u32 = 16;
/// How long a call may take beyond its own timeout, whatever the guest does.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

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
    Browser(BrowserAction),
    Computer(computer::Request),
    Checkpoint { name: String },
    RollBack { name: String },
    History { count: usize },
    GoToStep { step: u32 },
    Diff { from_step: u32, to_step: i64, path: String },
    Bisect { command: String, timeout: u32 },
    TryEach { commands: Vec<String>, adopt: bool, timeout: u32 },
}

impl Call {
    /// The schema has the defaults and the bounds.
    pub fn parse(name: &str, mut arguments: JsonObject) -> Result<Self> {
        let tool = TOOLS.iter().find(|tool| tool.name == name);
        let schema = &tool.with_context(|| format!("there is no tool '{name}'"))?.input_schema;
        let fields = schema["properties"].as_object().context("the tool has no schema")?;
        if let Some(key) = arguments.keys().find(|key| !fields.contains_key(*key)) {
            let known = fields.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            bail!("the arguments are invalid: there is no '{key}'; {name} takes {known}");
        }
        for (key, field) in fields {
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
            Self::Shell { timeout, .. }
            | Self::Python { timeout, .. }
            | Self::TryEach { timeout, .. } => timeout,
            Self::Bisect { timeout, .. } => timeout * BISECT_RUNS,
            _ => 0,
        }
    }

    pub async fn run(
        mut self,
        guest: &Guest,
        checkpoints: &str,
        cancelled: &CancellationToken,
    ) -> Result<Vec<ContentBlock>> {
        let limit = Duration::from_secs(self.seconds().into());
        let (client, id) = (&guest.client, &*guest.id);
        let is_shell = matches!(self, Self::Shell { .. });
        let work = async {
            if let Self::ReadFile { path, .. }
            | Self::WriteFile { path, .. }
            | Self::EditFile { path, .. }
            | Self::Diff { path, .. }
            | Self::ShareFile { path, .. } = &mut self
            {
                *path = resolve(guest, path).await?;
            }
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
                Self::Browser(action) => {
                    let BrowserView { text, jpeg } = client.act_in_browser(id, &action).await?;
                    match jpeg {
                        Some(jpeg) => return Ok(vec![image_of_base64(&jpeg)]),
                        None => clip(&text.unwrap_or_default()),
                    }
                }
                Self::Computer(request) => {
                    return Ok(vec![computer::computer(guest, request).await?]);
                }
                Self::Checkpoint { name } => {
                    let new = NewSnapshot {
                        name: Some(format!("{checkpoints}:{name}")),
                        ..NewSnapshot::default()
                    };
                    client.snapshot(id, &new).await?;
                    format!("Saved the checkpoint '{name}'.")
                }
                Self::RollBack { name } => {
                    match client
                        .roll_back(id, Revision::Snapshot(format!("{checkpoints}:{name}")))
                        .await
                    {
                        Err(error) if error.is(StatusCode::NOT_FOUND) => {
                            bail!("there is no checkpoint '{name}'; `checkpoint` saves one")
                        }
                        done => done?,
                    };
                    format!("The sandbox is back at the checkpoint '{name}'.")
                }
                Self::History { count } => history::history(guest, count).await?,
                Self::GoToStep { step } => {
                    client.roll_back(id, Revision::Step(step)).await?;
                    format!("The sandbox is as it was after step {step}.")
                }
                Self::Diff { from_step, to_step, path } => {
                    history::diff(guest, from_step, to_step, path).await?
                }
                Self::Bisect { command, .. } => {
                    history::bisect(guest, &command, limit / BISECT_RUNS).await?
                }
                Self::TryEach { commands, adopt, .. } => {
                    history::try_each(guest, &commands, adopt, limit).await?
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

async fn preview_url(guest: &Guest, port: u16, minutes: u32) -> Result<String> {
    let new = NewPreview { port, ttl_seconds: Some(minutes * 60) };
    let link = guest.client.preview(&guest.id, &new).await?;
    let probe = timeout(PROBE_TIMEOUT, open(guest.request(Method::OPTIONS, port, &[]))).await;
    let is_closed = matches!(probe, Ok(Err(error)) if error.to_string().contains(PORT_CLOSED));
    let note =
        if is_closed { format!("\n[Nothing listens on port {port} yet.]") } else { String::new() };
    Ok(link.url + &note)
}
