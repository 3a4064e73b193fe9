//! `sandboxd ls`.

use std::collections::BTreeMap;

use anyhow::Result;
use sandboxd_api::{ListedSandbox, SandboxFilter, SandboxRun, SandboxState};

use crate::daemon::LocalDaemon;
use crate::flags::pair;
use crate::print;
use crate::teams::{Team, Teams, gather};

#[derive(Debug, clap::Args)]
pub struct Ls {
    /// The paused ones too
    #[arg(short, long)]
    all: bool,
    /// Only those that have ended, with the reason
    #[arg(long, conflicts_with = "all")]
    ended: bool,
    /// Only those with this metadata
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Print only their ids, and only those of one team
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON list
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<()> {
        // Scripts pass these ids to `rm`, which must not end other teams' sandboxes unasked.
        let teams = match self.quiet {
            true => vec![Team { name: None, client: teams.one()? }],
            false => teams.all().await?,
        };
        if self.ended {
            return self.list_ended(&teams).await;
        }
        let state = (!self.all).then(|| "running".into());
        let filter = SandboxFilter { state, ..Default::default() };
        let mut found = gather(&teams, async |client| client.sandboxes(&filter).await).await?;
        found.retain(|it| has_labels(&it.item.metadata, &self.label));
        if self.json {
            print::json(&found)
        } else if self.quiet {
            found.iter().try_for_each(|it| print::line(&it.item.identity.sandbox_id))
        } else {
            let head = ["ID", "TEMPLATE", "STATE", "STARTED", "TIMEOUT", "METADATA"];
            print::table_of_teams(head, found.iter().map(|it| (it.team.as_deref(), row(&it.item))))
        }
    }

    async fn list_ended(&self, teams: &[Team]) -> Result<()> {
        let mut found = gather(teams, async |client| client.ended_sandboxes().await).await?;
        found.retain(|it| has_labels(&it.item.metadata, &self.label));
        if self.json {
            return print::json(&found);
        }
        if self.quiet {
            return found.iter().try_for_each(|it| print::line(&it.item.sandbox_id));
        }
        let row = |it: SandboxRun| {
            let [started, ended] = [Some(it.started_at), it.stopped_at]
                .map(|it| it.map_or("-".into(), print::relative));
            [
                it.sandbox_id,
                it.template_id,
                started,
                ended,
                it.reason.unwrap_or_default(),
                print::labels(&it.metadata),
            ]
        };
        let head = ["ID", "TEMPLATE", "STARTED", "ENDED", "REASON", "METADATA"];
        print::table_of_teams(
            head,
            found.iter().map(|it| (it.team.as_deref(), row(it.item.clone()))),
        )
    }
}

pub fn has_labels(metadata: &BTreeMap<String, String>, labels: &[(String, String)]) -> bool {
    labels.iter().all(|(key, value)| metadata.get(key) == Some(value))
}

fn row(sandbox: &ListedSandbox) -> [String; 6] {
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
        print::relative(sandbox.started_at),
        end.map_or("-".into(), print::relative),
        print::labels(&sandbox.metadata),
    ]
}
