//! `sandboxd logs`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use reqwest::StatusCode;
use sandboxd_api::{Direction, LogEntry, LogFilter, SandboxState};
use sandboxd_client::Client;

use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::Teams;

/// Where detached commands write, in the sandbox.
pub const OUTPUT: &str = "/var/log/sandboxd/output";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Logs {
    /// An id, or the start of one. One that has ended needs its whole id
    sandbox: String,
    /// Go on until the sandbox ends or pauses
    #[arg(short, long)]
    follow: bool,
    /// Print only the events, on stdout, one JSON object to a line
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<()> {
        let (client, id) = teams.find(&self.sandbox).await?;
        let (mut shown, mut offset) = (Vec::new(), 0);
        // The last entries are wanted, if there are more than a page.
        let newest_first =
            LogFilter { direction: Some(Direction::Backward), ..LogFilter::default() };
        loop {
            let state = match client.sandbox(&id).await {
                Err(error) if error.is(StatusCode::NOT_FOUND) => None,
                found => Some(found?.listed.state),
            };
            let is_running = state == Some(SandboxState::Running);
            let events = client.logs(&id, &newest_first).await?;
            events
                .iter()
                .rev()
                .filter(|it| !shown.contains(*it))
                .try_for_each(|it| self.show(it))?;
            shown = events;
            if is_running && !self.json {
                offset += show_output(&client, &id, offset).await?;
            }
            if state == Some(SandboxState::Paused) && !self.json {
                writeln!(std::io::stderr(), "Its commands' output shows after `sandboxd resume`.")?;
            }
            if !(self.follow && is_running) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn show(&self, event: &LogEntry) -> Result<()> {
        if self.json {
            return print::line(&serde_json::to_string(event)?);
        }
        let command = event.fields.get("command").map(|it| format!(": {it}"));
        let words = format!("{}{}", event.message, command.unwrap_or_default());
        Ok(writeln!(std::io::stderr(), "{:.3} {}", event.timestamp, print::inert(&words))?)
    }
}

/// Returns how many bytes there were past `offset`.
async fn show_output(client: &Client, id: &str, offset: u64) -> Result<u64> {
    let fetch = async {
        let guest = client.guest(id).await?;
        match guest.stat(OUTPUT).await?.size() > offset {
            true => guest.read_from(OUTPUT, offset).await.map(Some),
            false => Ok(None),
        }
    };
    let reply = match fetch.await {
        Err(error) if error.is(StatusCode::NOT_FOUND) || error.is(StatusCode::BAD_GATEWAY) => None,
        fetched => fetched?,
    };
    let Some(reply) = reply else { return Ok(0) };
    let (mut chunks, mut count, mut out) = (reply.bytes_stream(), 0, std::io::stdout());
    while let Some(chunk) = chunks.try_next().await.context("reading the output")? {
        out.write_all(&chunk).and_then(|()| out.flush())?;
        count += chunk.len() as u64;
    }
    Ok(count)
}
