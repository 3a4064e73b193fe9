//! `sandboxd ls`.

use anyhow::Result;
use jiff::Timestamp;
use sandboxd_api::{ListedSandbox, SandboxFilter, SandboxState};
use sandboxd_client::Client;

use crate::flags::pair;
use crate::print;

#[derive(Debug, clap::Args)]
pub struct Ls {
    /// The paused ones too
    #[arg(short, long)]
    all: bool,
    /// Only those with this metadata
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Print only their ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, client: &Client) -> Result<()> {
        let state = (!self.all).then(|| "running".into());
        let mut found = client.sandboxes(&SandboxFilter { state, ..Default::default() }).await?;
        found
            .retain(|it| self.label.iter().all(|(key, value)| it.metadata.get(key) == Some(value)));
        if self.json {
            print::json(&found)
        } else if self.quiet {
            found.iter().try_for_each(|it| print::line(&it.identity.sandbox_id))
        } else {
            let head = ["ID", "TEMPLATE", "STATE", "STARTED", "TIMEOUT", "METADATA"];
            print::table(head, found.iter().map(row))
        }
    }
}

fn row(sandbox: &ListedSandbox) -> [String; 6] {
    let until = |time| Timestamp::now().duration_until(time).as_secs();
    let labels: Vec<_> =
        sandbox.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let (state, end) = match (sandbox.state, &sandbox.paused_reason) {
        (SandboxState::Running, _) => ("running".into(), Some(sandbox.end_at)),
        (SandboxState::Paused, None) => ("paused".into(), sandbox.expires_at),
        (SandboxState::Paused, Some(reason)) => {
            let brief = reason.split(';').next().unwrap_or_default();
            (format!("paused: {brief}"), sandbox.expires_at)
        }
    };
    [
        sandbox.identity.sandbox_id.clone(),
        sandbox.identity.template_id.clone(),
        state,
        format!("{} ago", span(-until(sandbox.started_at))),
        end.map_or("-".into(), |time| format!("in {}", span(until(time)))),
        labels.join(",").chars().take(80).collect(),
    ]
}

fn span(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|unit| seconds >= 2 * unit.0).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / size)
}
