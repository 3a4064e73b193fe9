//! `sandboxd bisect`, `try` and `adopt`, which run commands in forks.

use std::time::Duration;

use anyhow::{Context, Result};
use sandboxd_client::{Client, Guest, Spawn};
use serde_json::json;

use super::exec::{Place, split};
use crate::print;
use crate::steps::{ending, verdict};

#[derive(Debug, clap::Args)]
struct InForks {
    #[command(flatten)]
    place: Place,
    /// A command that takes longer is killed, and has failed
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl InForks {
    async fn guest(&self, client: &Client, sandbox: &str) -> Result<Guest> {
        Ok(client.guest(sandbox).await?.as_user(self.place.user.as_deref()))
    }

    fn spawn(&self, words: &[impl AsRef<str>]) -> Spawn {
        let (env, cwd) = (self.place.variables(), self.place.workdir.clone());
        Spawn {
            env,
            cwd,
            timeout: Some(Duration::from_secs(self.timeout.into())),
            ..Spawn::program(words)
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Bisect {
    #[command(flatten)]
    how: InForks,
    /// A sandbox's id or the start of one, then the command and its arguments
    #[arg(required = true, num_args = 2.., trailing_var_arg = true, value_names = ["SANDBOX", "COMMAND"])]
    words: Vec<String>,
}

impl Bisect {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (sandbox, command) = split(&self.words);
        let guest = self.how.guest(client, sandbox).await?;
        let spinner = print::spinner("trying the command in forks".into());
        let found = guest.bisect(&self.how.spawn(command)).await?;
        drop(spinner);
        if !self.how.json {
            return print::text(&verdict(found.as_ref()));
        }
        print::json(&found.map(|it| {
            json!({"lastGood": it.last_good, "firstBad": it.first_bad, "exitCode": it.outcome.code, "output": it.outcome.output})
        }))
    }
}

#[derive(Debug, clap::Args)]
pub struct Try {
    #[command(flatten)]
    how: InForks,
    /// Give the sandbox the state of the first command that succeeds, and remove all the forks
    #[arg(long)]
    adopt: bool,
    /// An id, or the start of one
    sandbox: String,
    /// Each is one line for bash
    #[arg(required = true, value_name = "COMMAND")]
    commands: Vec<String>,
}

impl Try {
    /// The exit code is 1 if none succeeds.
    pub async fn run(self, client: &Client) -> Result<u8> {
        let guest = self.how.guest(client, &self.sandbox).await?;
        let spawns =
            Vec::from_iter(self.commands.iter().map(|it| self.how.spawn(&["bash", "-lc", it])));
        let (attempts, forks) = guest.try_each(&spawns, None).await?;
        let winner = attempts.iter().position(|it| it.outcome.code == Some(0));
        let adopted = match winner.filter(|_| self.adopt) {
            Some(winner) => client.adopt(&guest.id, &attempts[winner].sandbox).await,
            None => Ok(()),
        };
        // After a failure, the user may still want the winner's state.
        let has_adopted = self.adopt && adopted.is_ok();
        if has_adopted {
            forks.kill().await
        } else {
            forks.keep()
        }
        let mut views = Vec::new();
        for (at, (attempt, command)) in attempts.iter().zip(&self.commands).enumerate() {
            let (id, outcome, is_adopted) =
                (&attempt.sandbox, &attempt.outcome, has_adopted && winner == Some(at));
            views.push(json!({"command": command, "sandboxID": id, "exitCode": outcome.code, "output": outcome.output, "adopted": is_adopted}));
            if !self.how.json {
                let note = if is_adopted { ", adopted" } else { "" };
                print::text(&format!(
                    "{id} ({}{note}): {command}\n{}",
                    ending(outcome),
                    outcome.output
                ))?;
            }
        }
        if self.how.json {
            print::json(&views)?;
        }
        adopted.context("adopting the first that succeeded, so the forks were kept")?;
        Ok(winner.is_none().into())
    }
}

#[derive(Debug, clap::Args)]
pub struct Adopt {
    /// The one that gets the state, by its id or the start of that
    sandbox: String,
    /// The one that has it now, and that runs on
    fork: String,
}

impl Adopt {
    pub async fn run(self, client: &Client) -> Result<()> {
        Ok(client
            .adopt(&client.resolve(&self.sandbox).await?, &client.resolve(&self.fork).await?)
            .await?)
    }
}
