//! `sandboxd prune`.

use std::io::{IsTerminal, Write, stderr, stdin};

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use sandboxd_api::{ListedSandbox, SandboxFilter, SandboxState};

use super::lifecycle::report;
use super::ls::has_labels;
use crate::daemon::LocalDaemon;
use crate::flags::{pair, seconds};
use crate::print::inert;
use crate::teams::{Team, Teams};

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("data").multiple(true))]
pub struct Prune {
    /// Delete paused sandboxes too
    #[arg(long, group = "data")]
    paused: bool,
    /// Delete snapshots too
    #[arg(long, group = "data")]
    snapshots: bool,
    /// Only those that were paused or taken at least this long ago, such as 7d
    #[arg(long, value_name = "TIME", value_parser = seconds, requires = "data")]
    older_than: Option<u32>,
    /// Only those with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair, requires = "data")]
    label: Vec<(String, String)>,
    /// Don't ask first
    #[arg(short, long)]
    force: bool,
}

enum Item {
    Paused(String),
    Snapshot(String),
}

impl Prune {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<u8> {
        let (teams, mut doomed) = (teams.all().await?, Vec::new());
        let before =
            Timestamp::now() - SignedDuration::from_secs(self.older_than.unwrap_or(0).into());
        for team in &teams {
            doomed.extend(self.choose(team, before).await?.into_iter().map(|item| (team, item)));
        }
        if !self.force && !doomed.is_empty() {
            confirm(&doomed)?;
        }
        let mut outcomes = Vec::new();
        for (team, item) in doomed {
            outcomes.extend(self.delete(team, &item, before).await.transpose());
        }
        for team in &teams {
            let emptied = team.client.empty_build_cache().await;
            outcomes.push(emptied.map(|()| describe(team, "the build cache")).map_err(Into::into));
        }
        report(
            outcomes.into_iter().map(|it| it.map(|what| format!("deleted {what}"))).collect(),
            false,
        )
    }

    async fn choose(&self, team: &Team, before: Timestamp) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        if self.paused {
            let filter = SandboxFilter { state: Some("paused".into()), ..Default::default() };
            let mut found = team.client.sandboxes(&filter).await?;
            found.retain(|it| self.takes(it, before));
            items.extend(found.into_iter().map(|it| Item::Paused(it.identity.sandbox_id)));
        }
        if self.snapshots {
            let mut found = team.client.snapshots().await?;
            found.retain(|it| it.created_at <= before && has_labels(&it.metadata, &self.label));
            items.extend(found.into_iter().map(|it| Item::Snapshot(it.snapshot_id)));
        }
        Ok(items)
    }

    fn takes(&self, sandbox: &ListedSandbox, before: Timestamp) -> bool {
        sandbox.state == SandboxState::Paused
            && sandbox.end_at <= before
            && has_labels(&sandbox.metadata, &self.label)
    }

    /// It spares what has been resumed or taken anew while the question was open.
    async fn delete(&self, team: &Team, item: &Item, before: Timestamp) -> Result<Option<String>> {
        let client = &team.client;
        match item {
            Item::Paused(id) if self.takes(&client.sandbox(id).await?.listed, before) => {
                client.kill(id).await?;
            }
            Item::Snapshot(name)
                if client.snapshot_named(name).await?.is_some_and(|it| it.created_at <= before) =>
            {
                client.delete_template(name).await?;
            }
            _ => return Ok(None),
        }
        Ok(Some(describe(team, &item.describe())))
    }
}

impl Item {
    fn describe(&self) -> String {
        match self {
            Self::Paused(id) => format!("the paused sandbox {id}"),
            Self::Snapshot(name) => format!("the snapshot {name}"),
        }
    }
}

fn describe(team: &Team, what: &str) -> String {
    inert(&team.name.as_ref().map_or(what.into(), |name| format!("{what} of the team {name}")))
}

fn confirm(doomed: &[(&Team, Item)]) -> Result<()> {
    writeln!(stderr(), "This deletes for good:")?;
    for (team, item) in doomed {
        writeln!(stderr(), "  {}", describe(team, &item.describe()))?;
    }
    ensure!(stdin().is_terminal(), "nothing was deleted; with --force, they are");
    write!(stderr(), "Go on? [y/N] ")?;
    let answer = stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase();
    ensure!(["y", "yes"].contains(&&*answer), "nothing was deleted");
    Ok(())
}
