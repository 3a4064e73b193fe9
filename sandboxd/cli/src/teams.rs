//! Which teams a command acts for. A key acts for its own. Root on the daemon's host, with no key
//! in the environment, is the operator and can act for all.

use anyhow::{Result, bail};
use sandboxd_api::{TeamFilter, operator_key_for};
use sandboxd_client::Client;
use serde::Serialize;

use crate::daemon::{self, LocalDaemon};

#[derive(Debug, clap::Args)]
pub struct Teams<L: LocalDaemon> {
    #[command(flatten)]
    local: L,
    /// Act for this team. It takes root on the daemon's host
    #[arg(long, value_name = "NAME", global = true)]
    team: Option<String>,
}

#[derive(Debug)]
pub struct Team {
    /// Only the operator knows it.
    pub name: Option<String>,
    pub client: Client,
}

/// Something in a list, with its team if the list has those of several.
#[derive(Serialize)]
pub struct OfTeam<T> {
    #[serde(flatten)]
    pub item: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<String>,
}

/// Joins the teams' lists. While there is only one team, they don't name it.
pub async fn gather<T>(
    teams: &[Team],
    list: impl AsyncFn(&Client) -> sandboxd_client::Result<Vec<T>>,
) -> Result<Vec<OfTeam<T>>> {
    let mut all = Vec::new();
    for Team { name, client } in teams {
        let team = name.clone().filter(|_| teams.len() > 1);
        all.extend(list(client).await?.into_iter().map(|item| OfTeam { item, team: team.clone() }));
    }
    Ok(all)
}

impl<L: LocalDaemon> Teams<L> {
    /// The team that `--team` names, or else that of the key.
    pub fn one(&self) -> Result<Client> {
        match &self.team {
            Some(team) => self.operator(Some(team)),
            None => daemon::find(&self.local),
        }
    }

    /// The key's own team, for a command that saves the key. The operator's must not be saved,
    /// since it acts for every team.
    pub fn own(&self) -> Result<Client> {
        if self.team.is_some() {
            bail!(
                "this takes a key of the team's own, and not --team; `sandboxd key create` makes one"
            );
        }
        self.one()
    }

    /// All that the caller can act for, unless `--team` names one.
    pub async fn all(&self) -> Result<Vec<Team>> {
        match self.named(None).await? {
            Some(teams) => Ok(teams),
            None => Ok(vec![Team { name: self.team.clone(), client: self.one()? }]),
        }
    }

    /// The team of the sandbox whose id starts like this, and the whole id.
    pub async fn find(&self, prefix: &str) -> Result<(Client, String)> {
        let mut teams = self.named(Some(prefix)).await?.unwrap_or_default();
        if teams.len() > 1 {
            bail!("{} teams have an id that starts with '{prefix}'; give more of it", teams.len());
        }
        let client = teams.pop().map_or_else(|| self.one(), |team| Ok(team.client))?;
        let id = client.resolve(prefix).await?;
        Ok((client, id))
    }

    /// None unless the caller is the operator and has named no team.
    async fn named(&self, sandbox: Option<&str>) -> Result<Option<Vec<Team>>> {
        if self.team.is_some()
            || !daemon::is_local(&self.local)
            || self.local.operator_key().is_err()
        {
            return Ok(None);
        }
        let filter = TeamFilter { sandbox: sandbox.map(|it| it.trim().to_ascii_lowercase()) };
        let (operator, key) = (self.operator(None)?, self.local.operator_key()?);
        let team = |name: String| {
            let client = operator.with_key(&operator_key_for(&key, &name));
            Team { name: Some(name), client }
        };
        Ok(Some(operator.teams(&filter).await?.into_iter().map(team).collect()))
    }

    fn operator(&self, team: Option<&str>) -> Result<Client> {
        if let Some(team) = team.filter(|it| !it.bytes().all(|byte| byte.is_ascii_graphic())) {
            bail!("there is no team '{team}'; `sandboxd team ls` lists them");
        }
        let key = self.local.operator_key()?;
        let key = team.map_or(key.clone(), |team| operator_key_for(&key, team));
        Ok(Client::new(&self.local.url()?, &key)?)
    }
}
