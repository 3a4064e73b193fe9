//! `sandboxd key`. It works on the database, so the daemon may be running or not.

use anyhow::{Result, ensure};
use sandboxd_store::{Store, check_name};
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
            Self::Create { team, json } => {
                check_name("a team", &team)?;
                let key = Store::generate_key();
                let team = team.to_ascii_lowercase();
                store.add_key(&team, &key).await?;
                if json {
                    print::json(&json!({"key": key, "team": team}))?
                } else {
                    print::line(&key)?
                }
            }
            Self::Ls { json } => {
                let rows = store.keys().await?.into_iter().map(|key| {
                    [
                        key.id,
                        format!("e2b_...{}", key.suffix),
                        format!("{:.0}", key.created_at),
                        key.team,
                    ]
                });
                let view = |[id, key, created, team]: [String; 4]| {
                    json!({
                        "id": id,
                        "key": key,
                        "createdAt": created,
                        "team": team,
                    })
                };
                match json {
                    true => print::json(&rows.map(view).collect::<Vec<_>>())?,
                    false => print::table(["ID", "KEY", "CREATED", "TEAM"], rows)?,
                }
            }
            Self::Rm { id } => {
                ensure!(
                    store.remove_key(&id).await?,
                    "no key has the id '{id}'; see `sandboxd key ls`"
                );
                wait_for_daemons().await;
            }
        }
        Ok(())
    }
}
