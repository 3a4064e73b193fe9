//! `sandboxd team`. It works on the database, so the daemon may be running or not.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandboxd_cli::mebibytes;
use sandboxd_common::Limits;
use sandboxd_store::{Quota, Store, TeamRecord, TeamState};
use serde_json::{Value, json};

use super::{open_database, print, single_thread, wait_for_daemons};
use crate::config::{Config, Options};
use crate::data_dir::DataDir;

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Team {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// List the teams, with what each uses of its quotas
    #[command(visible_alias = "list")]
    Ls {
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Show one team's quotas, and where each comes from
    Show {
        name: String,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a team's quotas. With the value `default`, one goes back to that in [limits]
    Set {
        name: String,
        #[command(flatten)]
        changes: Changes,
    },
    /// Refuse a team's keys and its sandboxes' ports, and pause its sandboxes. Nothing is deleted
    Suspend { name: String },
    /// End a team's suspension. Its sandboxes stay paused until it resumes them
    Resume { name: String },
    /// Remove a team and its keys
    Rm {
        name: String,
        /// Delete its sandboxes, snapshots and templates too
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true)]
struct Changes {
    /// How many sandboxes it may run at once
    #[arg(long, value_name = "N", value_parser = count)]
    sandboxes: Option<Limit>,
    /// How many vCPUs those may have together
    #[arg(long, value_name = "N", value_parser = count)]
    cpus: Option<Limit>,
    /// How much memory those may have together, such as 8g
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Limit>,
    /// How much it may keep on disk, such as 50g
    #[arg(long, value_name = "SIZE", value_parser = size)]
    storage: Option<Limit>,
    /// How many other sizes of templates it may use at once
    #[arg(long, value_name = "N", value_parser = count)]
    variants: Option<Limit>,
}

/// None stands for the default.
#[derive(Clone, Copy, Debug)]
struct Limit(Option<u32>);

/// One quota of one team. Memory is in MiB, and storage in bytes.
struct Line {
    quota: Quota,
    used: u64,
    limit: Option<u64>,
    is_default: bool,
}

impl Team {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        single_thread()?
            .block_on(async { self.verb.run(&open_database(&config).await?, &config).await })
    }
}

impl Verb {
    async fn run(self, store: &Store, config: &Config) -> Result<()> {
        match self {
            Self::Ls { json } => {
                let teams = with_use(store, config, store.teams().await?).await?;
                if json {
                    return print::json(&teams.iter().map(as_json).collect::<Vec<_>>());
                }
                let rows = teams.into_iter().map(|(team, lines)| {
                    let [sandboxes, cpus, memory, storage, variants] =
                        lines.map(|it| format!("{} / {}", it.show(it.used), it.show_limit()));
                    [
                        team.name,
                        sandboxes,
                        cpus,
                        memory,
                        storage,
                        variants,
                        team.state.as_str().into(),
                    ]
                });
                print::table(
                    ["TEAM", "SANDBOXES", "CPUS", "MEMORY", "STORAGE", "VARIANTS", "STATE"],
                    rows,
                )
            }
            Self::Show { name, json } => {
                let team =
                    with_use(store, config, vec![find(store, &name).await?]).await?.remove(0);
                if json {
                    return print::json(&as_json(&team));
                }
                let rows = team.1.iter().map(|it| {
                    let source = match it.is_default {
                        true => format!("limits.{}", Limits::setting_of(it.quota)),
                        false => "team set".into(),
                    };
                    [it.quota.name().into(), it.show(it.used), it.show_limit(), source]
                });
                print::table(["QUOTA", "USED", "LIMIT", "FROM"], rows)
            }
            Self::Set { name, changes: Changes { sandboxes, cpus, memory, storage, variants } } => {
                let given =
                    Quota::ALL.into_iter().zip([sandboxes, cpus, memory, storage, variants]);
                let changes: Vec<_> =
                    given.filter_map(|(quota, limit)| Some((quota, limit?.0))).collect();
                Ok(store.set_quotas(&find(store, &name).await?.id, &changes).await?)
            }
            Self::Suspend { name } => set_state(store, &name, TeamState::Suspended).await,
            Self::Resume { name } => set_state(store, &name, TeamState::Active).await,
            Self::Rm { name, force } => remove(store, config, &name, force).await,
        }
    }
}

async fn set_state(store: &Store, name: &str, state: TeamState) -> Result<()> {
    let is_set = store.set_team_state(&find(store, name).await?.id, state).await?;
    ensure!(is_set, "the team '{name}' is being removed");
    wait_for_daemons().await;
    Ok(())
}

async fn remove(store: &Store, config: &Config, name: &str, force: bool) -> Result<()> {
    let team = find(store, name).await?;
    if !force && team.state != TeamState::Removed {
        let all = store.inventory().await?;
        let [sandboxes, snapshots, templates] = [all.sandboxes, all.snapshots, all.templates]
            .map(|some| some.iter().filter(|it| it.team.as_ref() == Some(&team.name)).count());
        ensure!(
            sandboxes + snapshots + templates == 0,
            "the team '{name}' has {sandboxes} sandboxes, {snapshots} snapshots and {templates} \
             templates; with --force they are deleted for good"
        );
    }
    store.set_team_state(&team.id, TeamState::Removed).await?;
    let is_served =
        config.database_url.is_some() || DataDir::existing(&config.data_dir)?.is_claimed();
    let late = Instant::now() + REMOVAL_TIMEOUT;
    while store.team_named(name).await?.is_some_and(|it| it.id == team.id) {
        if !is_served || late < Instant::now() {
            return print::line(
                "Its keys are gone. The daemon deletes the rest as soon as it can.",
            );
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    wait_for_daemons().await;
    Ok(())
}

impl Line {
    fn show(&self, amount: u64) -> String {
        match self.quota {
            Quota::Memory => print::size(amount << 20),
            Quota::Storage => print::size(amount),
            _ => amount.to_string(),
        }
    }

    fn show_limit(&self) -> String {
        match (self.limit, self.quota) {
            (Some(limit), _) => self.show(limit),
            (None, Quota::Storage) => "a share".into(),
            (None, _) => "none".into(),
        }
    }
}

async fn find(store: &Store, name: &str) -> Result<TeamRecord> {
    store.team_named(name).await?.with_context(|| {
        format!("there is no team '{name}'; `sandboxd key create --team NAME` makes one")
    })
}

async fn with_use(
    store: &Store,
    config: &Config,
    teams: Vec<TeamRecord>,
) -> Result<Vec<(TeamRecord, [Line; 5])>> {
    let (running, variants) = (store.running_anywhere().await?, store.variants_in_use(None).await?);
    let stored = [
        store.stored_on_nodes().await?,
        store.stored_in_bucket_alone().await?,
        store.stored_in_volumes().await?,
    ];
    let describe = |team: TeamRecord| {
        let TeamRecord { id, quotas, .. } = &team;
        let running = running.get(id).copied().unwrap_or_default();
        let line = |quota| {
            let own = quotas.get(&quota).copied();
            let (used, unit) = match quota {
                Quota::Sandboxes => (running.sandboxes, 1),
                Quota::Cpus => (running.cpus, 1),
                Quota::Memory => (running.memory_mib, 1),
                Quota::Storage => (stored.iter().filter_map(|it| it.get(id)).sum(), 1 << 20),
                Quota::Variants => (variants.get(id).map_or(0, Vec::len) as u64, 1),
            };
            let limit = own.or(config.limits.default_quota(quota)).map(|it| u64::from(it) * unit);
            Line { quota, used, limit, is_default: own.is_none() }
        };
        let lines = Quota::ALL.map(line);
        (team, lines)
    };
    Ok(teams.into_iter().map(describe).collect())
}

/// It has the keys that the API gives a team's quotas.
fn as_json((team, lines): &(TeamRecord, [Line; 5])) -> Value {
    let mut team = json!({"name": team.name, "state": team.state.as_str()});
    for Line { quota, used, limit, is_default } in lines {
        let key = match quota {
            Quota::Memory => "memoryMB",
            Quota::Storage => "storageBytes",
            other => other.name(),
        };
        team[key] = json!({"used": used, "limit": limit, "isDefault": is_default});
    }
    team
}

fn count(text: &str) -> Result<Limit, String> {
    or_default(text, |text| text.parse().map_err(|_| "use a whole number"))
}

fn size(text: &str) -> Result<Limit, String> {
    or_default(text, mebibytes)
}

fn or_default(text: &str, parse: fn(&str) -> Result<u32, &'static str>) -> Result<Limit, String> {
    let limit = (text != "default").then(|| parse(text)).transpose();
    limit.map(Limit).map_err(|how| format!("{how}, or `default`"))
}
