//! `sandboxd secret`.

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use sandboxd_api::{NewSecret, SecretUpdate};

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::{Teams, gather};

/// More than the daemon takes, which then names its limit.
const MAX_READ_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Secret<L: LocalDaemon> {
    #[command(flatten)]
    teams: Teams<L>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Store a secret, or give it a new value, which is read from stdin
    Set { name: String },
    /// List the secrets, without their values
    #[command(visible_alias = "list")]
    Ls {
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Delete secrets, so that running sandboxes can't use them either
    Rm {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

impl<L: LocalDaemon> Secret<L> {
    pub fn run(self) -> Result<()> {
        single_thread()?.block_on(async {
            let client = self.teams.one()?;
            match self.verb {
                Verb::Set { name } => {
                    let value = read_value()?;
                    let new = NewSecret {
                        name: name.clone(),
                        value: value.clone(),
                        ..Default::default()
                    };
                    let secret = match client
                        .update_secret(&name, &SecretUpdate { value, metadata: None })
                        .await
                    {
                        Err(error) if error.is(StatusCode::NOT_FOUND) => {
                            client.create_secret(&new).await
                        }
                        updated => updated,
                    };
                    print::line(&secret?.name)
                }
                Verb::Ls { json } => {
                    let found =
                        gather(&self.teams.all().await?, async |it| it.secrets().await).await?;
                    if json {
                        return print::json(&found);
                    }
                    let rows = found.iter().map(|it| {
                        let sandboxd_api::Secret { name, current_version, updated_at, .. } =
                            &it.item;
                        (
                            it.team.as_deref(),
                            [
                                name.clone(),
                                current_version.to_string(),
                                print::relative(*updated_at),
                            ],
                        )
                    });
                    print::table_of_teams(["NAME", "VERSION", "UPDATED"], rows)
                }
                Verb::Rm { names } => {
                    for name in names {
                        client.delete_secret(&name).await?;
                    }
                    Ok(())
                }
            }
        })
    }
}

/// An argument would be in the shell's history, and in the list of processes.
fn read_value() -> Result<String> {
    ensure!(
        !stdin().is_terminal(),
        "pipe the value in, as in `printenv TOKEN | sandboxd secret set NAME`"
    );
    let mut text = String::new();
    stdin().take(MAX_READ_BYTES).read_to_string(&mut text).context("the value must be UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}
