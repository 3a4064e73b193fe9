//! `sandboxd logs`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use reqwest::{Method, StatusCode, header};
use serde_json::Value;

use crate::client::{Client, Refusal, items, open, send, text};
use crate::commands::print;

/// Where detached commands write, in the sandbox.
pub const OUTPUT: &str = "/var/log/sandboxd/output";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Logs {
    /// An id, or the start of one. For a day after its end, a whole id still says why
    sandbox: String,
    /// Go on until the sandbox ends or pauses
    #[arg(short, long)]
    follow: bool,
    /// Print only the events, on stdout, one JSON object to a line
    #[arg(long)]
    json: bool,
}

impl Logs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let id = client.resolve(&self.sandbox).await?;
        let (mut shown, mut offset) = (Vec::<Value>::new(), 0);
        loop {
            let state = match client.get(&["sandboxes", &id]).await {
                Err(error) if Refusal::is(&error, StatusCode::NOT_FOUND) => Value::Null,
                found => found?["state"].clone(),
            };
            let is_running = state == "running";
            // The last ones, should there be more than a page.
            let request = client.request(Method::GET, &["v2", "sandboxes", &id, "logs"]);
            let page = send(request.query(&[("direction", "backward")])).await?;
            let events = items(&page["logs"]);
            events
                .iter()
                .rev()
                .filter(|it| !shown.contains(it))
                .try_for_each(|it| self.show(it))?;
            shown = events.to_vec();
            if is_running && !self.json {
                offset += show_output(client, &id, offset).await?;
            }
            if state == "paused" && !self.json {
                writeln!(
                    std::io::stderr(),
                    "Its commands and their output show after `sandboxd resume`."
                )?;
            }
            if !(self.follow && is_running) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn show(&self, event: &Value) -> Result<()> {
        if self.json {
            return print::line(&event.to_string());
        }
        let time: Timestamp = text(&event["timestamp"]).parse()?;
        let command = event["fields"]["command"].as_str().map(|it| format!(": {it}"));
        let words = format!("{}{}", text(&event["message"]), command.unwrap_or_default());
        Ok(writeln!(std::io::stderr(), "{time:.3} {}", print::inert(&words))?)
    }
}

/// Returns how many bytes there were past `offset`.
async fn show_output(client: &Client, id: &str, offset: u64) -> Result<u64> {
    let fetch = async {
        let guest = client.guest(id).await?;
        let size: u64 = text(&guest.entry("Stat", OUTPUT).await?["size"]).parse()?;
        let request =
            guest.file(Method::GET, OUTPUT).header(header::RANGE, format!("bytes={offset}-"));
        if size > offset { open(request).await.map(Some) } else { Ok(None) }
    };
    let is_gone = |error| {
        [StatusCode::NOT_FOUND, StatusCode::BAD_GATEWAY].iter().any(|&it| Refusal::is(error, it))
    };
    let fetched = fetch.await;
    if fetched.as_ref().is_err_and(is_gone) {
        return Ok(0);
    }
    let Some(reply) = fetched? else { return Ok(0) };
    let (mut chunks, mut count, mut out) = (reply.bytes_stream(), 0, std::io::stdout());
    while let Some(chunk) = chunks.try_next().await.context("reading the output")? {
        out.write_all(&chunk).and_then(|()| out.flush())?;
        count += chunk.len() as u64;
    }
    Ok(count)
}
