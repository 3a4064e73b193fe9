//! `sandboxd team`. It works on the database, so the daemon may be running or not.

use anyhow::{Context, Result};
use sandboxd_cli::mebibytes;
use sandboxd_common::Limits;
use sandboxd_store::{Quota, Store, TeamRecord};
use serde_json::{Value, json};

use super::{open_database, print, single_thread};
use crate::config::{Config, Options};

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
                let rows = teams.into_iter().map(|(name, lines)| {
                    let [sandboxes, cpus, memory, storage, variants] =
                        lines.map(|it| format!("{} / {}", it.show(it.used), it.show_limit()));
                    [name, sandboxes, cpus, memory, storage, variants]
                });
                print::table(["TEAM", "SANDBOXES", "CPUS", "MEMORY", "STORAGE", "VARIANTS"], rows)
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
        }
    }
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
    let found = store.teams().await?.into_iter().find(|it| it.name.eq_ignore_ascii_case(name));
    found.with_context(|| {
        format!("there is no team '{name}'; `sandboxd key create --team NAME` makes one")
    })
}

async fn with_use(
    store: &Store,
    config: &Config,
    teams: Vec<TeamRecord>,
) -> Result<Vec<(String, [Line; 5])>> {
    let (running, variants) = (store.running_anywhere().await?, store.variants_in_use(None).await?);
    let stored = [store.stored_on_nodes().await?, store.stored_in_bucket_alone().await?];
    let describe = |TeamRecord { id, name, quotas }| {
        let running = running.get(&id).copied().unwrap_or_default();
        let line = |quota| {
            let own = quotas.get(&quota).copied();
            let (used, unit) = match quota {
                Quota::Sandboxes => (running.sandboxes, 1),
                Quota::Cpus => (running.cpus, 1),
                Quota::Memory => (running.memory_mib, 1),
                Quota::Storage => (stored.iter().filter_map(|it| it.get(&id)).sum(), 1 << 20),
                Quota::Variants => (variants.get(&id).map_or(0, Vec::len) as u64, 1),
            };
            let limit = own.or(config.limits.default_quota(quota)).map(|it| u64::from(it) * unit);
            Line { quota, used, limit, is_default: own.is_none() }
        };
        (name, Quota::ALL.map(line))
    };
    Ok(teams.into_iter().map(describe).collect())
}

/// It has the keys that the API gives a team's quotas.
fn as_json((name, lines): &(String, [Line; 5])) -> Value {
    let mut team = json!({"name": name});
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
