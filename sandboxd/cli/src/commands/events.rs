//! `sandboxd events`.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use sandboxd_api::{Event, EventFilter, Paging};
use sandboxd_client::Client;

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::teams::Teams;
use crate::{flags, print};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// One node's events may reach the database this much later than another's.
const OVERLAP: Duration = Duration::from_secs(3);
const USUAL_AGE: Duration = Duration::from_secs(3600);

#[derive(Debug, clap::Args)]
pub struct Events<L: LocalDaemon> {
    /// An id, or the start of one that has not ended [default: all of the team's sandboxes]
    sandbox: Option<String>,
    /// Only this type, or one of lifecycle, command, file, network, secret and key
    #[arg(short, long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Such as 2h or 2027-01-31 [default: with no sandbox, 1h]
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    since: Option<Timestamp>,
    /// Go on as more come, until the sandbox ends
    #[arg(short, long)]
    follow: bool,
    /// Print one JSON object to a line, with all its fields
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    teams: Teams<L>,
}

impl<L: LocalDaemon> Events<L> {
    pub fn run(self) -> Result<()> {
        single_thread()?.block_on(async {
            let (client, sandbox) = match &self.sandbox {
                Some(prefix) => self.teams.find(prefix).await.map(|(it, id)| (it, Some(id)))?,
                None => (self.teams.one()?, None),
            };
            let since = self.since.or(sandbox.is_none().then(|| Timestamp::now() - USUAL_AGE));
            let types = Some(self.types.join(","));
            self.show_all(&client, EventFilter { sandbox, types, since, order: None }).await
        })
    }

    async fn show_all(&self, client: &Client, mut filter: EventFilter) -> Result<()> {
        let (mut paging, mut shown) = (Paging::default(), HashMap::new());
        let mut has_ended = false;
        loop {
            for event in client.events(&filter, &mut paging).await? {
                has_ended |= filter.sandbox.is_some() && event.kind == "sandbox.lifecycle.killed";
                if shown.insert(event.id.clone(), event.timestamp).is_none() {
                    self.show(&event)?;
                }
            }
            if let Some(&latest) = shown.values().max() {
                shown.retain(|_, at| *at >= latest - OVERLAP);
                filter.since = filter.since.max(Some(latest - OVERLAP));
            }
            if paging.next_token.is_some() {
                continue;
            }
            if let (Some(id), true, None) = (&filter.sandbox, self.types.is_empty(), self.since) {
                ensure!(
                    !shown.is_empty(),
                    "there are no events of '{id}'; `sandboxd ls --ended` has whole ids"
                );
            }
            if !self.follow || has_ended {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn show(&self, event: &Event) -> Result<()> {
        if self.json {
            return print::line(&serde_json::to_string(event)?);
        }
        let mut words = vec![format!("{:.3}", event.timestamp)];
        if self.sandbox.is_none() && !event.sandbox_id.is_empty() {
            words.push(event.sandbox_id.clone());
        }
        words.push(event.summary.clone());
        words.extend(
            event
                .key
                .as_ref()
                .map(|key| format!("[key {}]", [&*key.id, &key.name].join(" ").trim_end())),
        );
        print::line(&print::inert(&words.join("  ")))
    }
}
