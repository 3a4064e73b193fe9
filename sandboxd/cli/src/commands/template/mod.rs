//! `sandboxd template`.

mod build;

use anyhow::Result;
use sandboxd_api::{BuildStatus, Snapshot};
use sandboxd_client::Client;
use serde::Serialize;

use super::single_thread;
use crate::daemon::LocalDaemon;
use crate::print;
use crate::teams::Teams;

#[derive(Debug, clap::Args)]
pub struct Template<L: LocalDaemon> {
    #[command(flatten)]
    teams: Teams<L>,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Build a template from a Dockerfile
    Build(Box<build::Build>),
    /// List the stock templates, and the team's templates and snapshots
    #[command(visible_alias = "ls")]
    List {
        #[arg(long)]
        json: bool,
    },
    /// Remove templates or snapshots, or one tag of each. Their sandboxes run on
    Rm {
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
    },
    /// Do now what the first create from a template would wait for, such as building
    /// code-interpreter-v1
    Prepare { name: String },
    /// Empty the team's cache of uploads, images and steps
    Prune,
}

impl<L: LocalDaemon> Template<L> {
    pub fn run(self) -> Result<()> {
        single_thread()?.block_on(async { self.verb.run(&self.teams.one()?).await })
    }
}

impl Verb {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Build(build) => build.run(client).await?,
            Self::List { json } => {
                let templates =
                    client.templates().await?.into_iter().map(|it| Listed::Template(it.into()));
                let snapshots =
                    client.snapshots().await?.into_iter().map(|it| Listed::Snapshot(it.into()));
                let all: Vec<_> = templates.chain(snapshots).collect();
                match json {
                    true => print::json(&all)?,
                    false => print::table(
                        ["NAME", "STATUS", "CPUS", "MIB", "TAGS"],
                        all.iter().map(row),
                    )?,
                }
            }
            Self::Rm { names } => {
                for name in names {
                    client.delete_template(&name).await?;
                }
            }
            Self::Prepare { name } => {
                let _spinner =
                    print::spinner(format!("preparing {name}; the daemon's log has the details"));
                client.prepare_template(&name).await?;
            }
            Self::Prune => client.empty_build_cache().await?,
        }
        Ok(())
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Listed {
    Template(Box<sandboxd_api::Template>),
    Snapshot(Box<Snapshot>),
}

fn row(listed: &Listed) -> [String; 5] {
    match listed {
        Listed::Template(template) => [
            template.template_id.clone(),
            match (template.build_status, template.last_build_status) {
                (BuildStatus::Ready, BuildStatus::Error) => {
                    "ready, but its last build failed".into()
                }
                (status, _) => status.as_str().into(),
            },
            template.cpu_count.to_string(),
            template.memory_mb.to_string(),
            template.tags.join(","),
        ],
        Listed::Snapshot(snapshot) => {
            let id = &snapshot.snapshot_id;
            let (name, tag) = id.rsplit_once(':').unwrap_or((id, ""));
            [name, "snapshot", "-", "-", tag].map(String::from)
        }
    }
}
