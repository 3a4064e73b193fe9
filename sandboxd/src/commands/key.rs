//! `sandboxd key`. It works on the database, so the daemon may be running or not.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandboxd_store::{KeyOptions, KeyRecord, Store, check_key_name, check_name, now};
use serde_json::json;

use super::{open_database, print, single_thread, wait_for_daemons};
use crate::config::Options;

#[derive(Debug, clap::Args)]
pub struct Key {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Make a key and print it. Only its hash is kept
    Create {
        /// The team that owns the key and its sandboxes. It is created if it is new
        #[arg(long, default_value = "default")]
        team: String,
        /// What it is for, to be shown in the list
        #[arg(long, default_value = "", hide_default_value = true)]
        name: String,
        /// It can list and describe, but change nothing. It gets no working token, and no sandbox's log
        #[arg(long)]
        read_only: bool,
        /// It can also make, rename and remove its team's keys through the API
        #[arg(long, conflicts_with = "read_only")]
        admin: bool,
        /// After this time, such as 12h or 90d, it ends as if it were removed
        #[arg(long, value_name = "TIME", value_parser = sandboxd_cli::seconds)]
        expires: Option<u32>,
        /// Print it in a JSON object
        #[arg(long)]
        json: bool,
    },
    /// List the keys
    #[command(visible_alias = "list")]
    Ls {
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Revoke a key, with the tokens, links and streams that were got with it
    Rm {
        /// The id that `ls` shows
        id: String,
    },
}

impl Key {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        single_thread()?.block_on(async { self.verb.run(&open_database(&config).await?).await })
    }
}

impl Verb {
    async fn run(self, store: &Store) -> Result<()> {
        match self {
            Self::Create { team, name, read_only, admin, expires, json } => {
                check_name("a team", &team)?;
                check_key_name(&name).map_err(anyhow::Error::msg)?;
                let expires_at = expires.map(|it| now() + Duration::from_secs(it.into()));
                let options =
                    KeyOptions { name, is_read_only: read_only, is_admin: admin, expires_at };
                let key = Store::generate_key();
                let team = team.to_ascii_lowercase();
                store.add_key_with(&team, &key, options, Some(operator())).await?;
                if json {
                    print::json(&json!({"key": key, "team": team}))?
                } else {
                    print::line(&key)?
                }
            }
            Self::Ls { json: true } => {
                print::json(&store.keys().await?.into_iter().map(view).collect::<Vec<_>>())?;
            }
            Self::Ls { json: false } => {
                let heads =
                    ["ID", "KEY", "NAME", "ACCESS", "CREATED", "EXPIRES", "LAST USED", "TEAM"];
                print::table(heads, store.keys().await?.into_iter().map(row))?;
            }
            Self::Rm { id } => {
                ensure!(
                    store.remove_key(&id, Some(operator())).await?,
                    "no key has the id '{id}'; see `sandboxd key ls`"
                );
                wait_for_daemons().await;
            }
        }
        Ok(())
    }
}

fn operator() -> sandboxd_store::Actor {
    sandboxd_store::Actor { id: "0".repeat(12), name: "operator".into() }
}

fn time(time: Option<jiff::Timestamp>) -> Option<String> {
    time.map(|it| format!("{it:.0}"))
}

fn view(key: KeyRecord) -> serde_json::Value {
    json!({
        "id": key.id,
        "key": format!("e2b_...{}", key.suffix),
        "name": key.options.name,
        "readOnly": key.options.is_read_only,
        "admin": key.options.is_admin,
        "createdAt": time(Some(key.created_at)),
        "expiresAt": time(key.options.expires_at),
        "lastUsedAt": time(key.last_used_at),
        "team": key.team,
    })
}

fn row(key: KeyRecord) -> [String; 8] {
    let KeyOptions { name, is_read_only, is_admin, expires_at } = key.options;
    let [created, expires, used] = [Some(key.created_at), expires_at, key.last_used_at]
        .map(|it| time(it).unwrap_or_else(|| "never".into()));
    let access = match (is_read_only, is_admin) {
        (true, _) => "read-only",
        (_, true) => "admin",
        _ => "full",
    };
    [
        key.id,
        format!("e2b_...{}", key.suffix),
        name,
        access.into(),
        created,
        expires,
        used,
        key.team,
    ]
}
