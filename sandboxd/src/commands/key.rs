//! `sandboxd key`. It works on the database, so the daemon may be running or not.

use std::io::Write;

use anyhow::{Result, ensure};
use sandboxd_store::Store;

use super::single_thread;
use crate::config::Options;
use crate::data_dir::DataDir;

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
    },
    /// List the keys
    Ls,
    /// Revoke a key
    Rm {
        /// The id that `ls` shows
        id: String,
    },
}

impl Key {
    pub fn run(self) -> Result<()> {
        let data = DataDir::existing(&self.options.load()?.data_dir)?;
        single_thread()?.block_on(async { self.verb.run(&data.store().await?).await })
    }
}

impl Verb {
    async fn run(self, store: &Store) -> Result<()> {
        let mut out = std::io::stdout();
        match self {
            Self::Create { team } => {
                let is_plain =
                    team.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
                ensure!(
                    is_plain && (1..=64).contains(&team.len()),
                    "a team's name has 1 to 64 letters, digits, dots, - or _"
                );
                let key = Store::generate_key();
                store.add_key(&team.to_ascii_lowercase(), &key).await?;
                writeln!(out, "{key}")?;
            }
            Self::Ls => {
                writeln!(out, "{:14}{:14}{:22}TEAM", "ID", "KEY", "CREATED")?;
                for key in store.keys().await? {
                    writeln!(
                        out,
                        "{:14}e2b_...{:7}{:.0}  {}",
                        key.id, key.suffix, key.created_at, key.team
                    )?;
                }
            }
            Self::Rm { id } => ensure!(
                store.remove_key(&id).await?,
                "no key has the id '{id}'; see `sandboxd key ls`"
            ),
        }
        Ok(())
    }
}
