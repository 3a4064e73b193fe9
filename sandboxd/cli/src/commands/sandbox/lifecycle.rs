//! `sandboxd pause`, `resume`, `fork` and `rm`.

use anyhow::{Result, anyhow, bail};
use reqwest::StatusCode;
use sandboxd_api::ForkOutcome;
use sandboxd_client::Client;

use super::keep_alive::USUAL_TIMEOUT;
use crate::daemon::LocalDaemon;
use crate::flags::{label_change, variables};
use crate::print;
use crate::teams::Teams;

const LEAST_TO_REMOVE: usize = 3;

#[derive(Debug, clap::Args)]
struct Several {
    /// Ids, or the starts of them
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
    /// Print a JSON list of the ids
    #[arg(long)]
    json: bool,
}

impl Several {
    /// One that fails doesn't stop the rest.
    async fn each(
        &self,
        teams: &Teams<impl LocalDaemon>,
        act: impl AsyncFn(&Client, &str) -> sandboxd_client::Result<()>,
    ) -> Result<u8> {
        let mut outcomes = Vec::new();
        for given in &self.sandboxes {
            let outcome = async {
                let (client, id) = teams.find(given).await?;
                Ok(act(&client, &id).await.map(|()| id)?)
            };
            outcomes.push(outcome.await);
        }
        report(outcomes, self.json)
    }
}

/// Returns the exit code.
pub fn report(outcomes: Vec<Result<String>>, as_json: bool) -> Result<u8> {
    let ids: Vec<_> = outcomes
        .iter()
        .filter_map(|it| it.as_ref().inspect_err(|it| print::complain(it)).ok())
        .collect();
    match as_json {
        true => print::json(&ids)?,
        false => ids.iter().try_for_each(|id| print::line(id))?,
    }
    Ok((ids.len() < outcomes.len()).into())
}

#[derive(Debug, clap::Args)]
pub struct Pause {
    #[command(flatten)]
    which: Several,
}

impl Pause {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<u8> {
        self.which.each(teams, async |client, id| client.pause(id).await).await
    }
}

#[derive(Debug, clap::Args)]
pub struct Resume {
    #[command(flatten)]
    which: Several,
    /// They then last at least this long
    #[arg(long, value_name = "SECONDS", default_value_t = USUAL_TIMEOUT)]
    timeout: u32,
}

impl Resume {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<u8> {
        self.which
            .each(teams, async |client, id| client.connect(id, self.timeout).await.map(drop))
            .await
    }
}

#[derive(Debug, clap::Args)]
pub struct Rm {
    #[command(flatten)]
    which: Several,
    /// Don't mind those that have ended already
    #[arg(short, long)]
    force: bool,
}

impl Rm {
    pub async fn run(self, teams: &Teams<impl LocalDaemon>) -> Result<u8> {
        if let Some(short) = self.which.sandboxes.iter().find(|it| it.len() < LEAST_TO_REMOVE) {
            bail!("'{short}' may be a slip; give at least {LEAST_TO_REMOVE} characters of an id");
        }
        let remove = async |client: &Client, id: &str| match client.kill(id).await {
            Err(error) if self.force && error.is(StatusCode::NOT_FOUND) => Ok(()),
            removed => removed,
        };
        self.which.each(teams, remove).await
    }
}

#[derive(Debug, clap::Args)]
pub struct Fork {
    /// An id, or the start of one
    sandbox: String,
    /// How many copies
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
    /// Copy it as it was after this step of its history
    #[arg(long, value_name = "NUMBER")]
    step: Option<u32>,
    /// How long each lasts
    #[arg(long, value_name = "SECONDS", default_value_t = USUAL_TIMEOUT)]
    timeout: u32,
    /// Set a label of the copies, or with KEY- leave one out
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label_change)]
    label: Vec<(String, Option<String>)>,
    /// Set a variable for the copies' new commands. With no value, it has the one that it has here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Print a JSON list of their ids
    #[arg(long)]
    json: bool,
}

impl Fork {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let id = client.resolve(&self.sandbox).await?;
        let body = sandboxd_api::Fork {
            count: Some(self.count),
            step: self.step,
            timeout: Some(self.timeout),
            metadata: Some(self.label.into_iter().collect()),
            env_vars: Some(variables(&self.env)),
            ..Default::default()
        };
        let outcome = |child| match child {
            ForkOutcome::Sandbox(child) => Ok(child.identity.sandbox_id),
            ForkOutcome::Error(error) => Err(anyhow!(error.message)),
        };
        report(client.fork(&id, &body).await?.into_iter().map(outcome).collect(), self.json)
    }
}
