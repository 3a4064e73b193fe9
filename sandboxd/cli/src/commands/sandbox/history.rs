//! `sandboxd history`, `rollback` and `diff`.

use std::convert::Infallible;
use std::io::{IsTerminal, Write, stdout};

use anyhow::{Result, anyhow, ensure};
use sandboxd_api::{DiffRequest, Revision};
use sandboxd_client::Client;

use crate::print;
use crate::steps::{action, change_line, notes};

fn revision(text: &str) -> Result<Revision, Infallible> {
    Ok(text.parse().map_or_else(|_| Revision::Snapshot(text.into()), Revision::Step))
}

#[derive(Debug, clap::Args)]
pub struct History {
    /// An id, or the start of one
    sandbox: String,
    /// Have it take a checkpoint after each step from now on
    #[arg(long)]
    start: bool,
    /// Stop that, and delete its steps and their checkpoints
    #[arg(long, conflicts_with = "start")]
    delete: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["start", "delete"])]
    json: bool,
}

impl History {
    pub async fn run(self, client: &Client) -> Result<()> {
        let id = client.resolve(&self.sandbox).await?;
        if self.start {
            return Ok(client.start_history(&id).await?);
        } else if self.delete {
            return Ok(client.delete_history(&id).await?);
        }
        let history = client.history(&id).await?;
        if self.json {
            return print::json(&history);
        }
        ensure!(
            history.enabled,
            "sandbox {id} keeps no history; `sandboxd history --start` begins one"
        );
        let row = |step: &sandboxd_api::Step| {
            [step.number.to_string(), print::relative(step.at), action(step, 80), notes(step)]
        };
        print::table(["STEP", "TIME", "ACTION", "NOTES"], history.steps.iter().map(row))
    }
}

#[derive(Debug, clap::Args)]
pub struct Rollback {
    /// An id, or the start of one
    sandbox: String,
    /// The number of a step of its history, or the name of a snapshot
    #[arg(value_name = "STEP|SNAPSHOT", value_parser = revision)]
    to: Revision,
}

impl Rollback {
    pub async fn run(self, client: &Client) -> Result<()> {
        Ok(client.roll_back(&client.resolve(&self.sandbox).await?, self.to).await.map(drop)?)
    }
}

#[derive(Debug, clap::Args)]
pub struct Diff {
    /// An id, or the start of one
    sandbox: String,
    /// A step or a snapshot [default: its template]
    #[arg(value_parser = revision)]
    from: Option<Revision>,
    /// A step or a snapshot [default: the sandbox as it is now]
    #[arg(value_parser = revision)]
    to: Option<Revision>,
    /// Compare only this file or folder
    #[arg(long)]
    path: Option<String>,
    /// Print patches for text files, and only the names of the others
    #[arg(short, long)]
    patch: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Diff {
    pub async fn run(self, client: &Client) -> Result<()> {
        let request = DiffRequest {
            from: self.from,
            to: self.to,
            path: self.path,
            patches: Some(self.patch),
        };
        let diff = client.diff(&client.resolve(&self.sandbox).await?, &request).await?;
        if self.json {
            return print::json(&diff);
        }
        for change in &diff.changes {
            match &change.patch {
                Some(patch) if stdout().is_terminal() => print::text(patch)?,
                Some(patch) => stdout().write_all(patch.as_bytes())?,
                None => print::line(&change_line(change))?,
            }
        }
        if diff.truncated {
            print::complain(&anyhow!("more files differ than these; narrow it with --path"));
        }
        Ok(())
    }
}
