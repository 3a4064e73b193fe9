//! `sandboxd template`. It calls a running daemon.

mod build;

use anyhow::Result;
use serde_json::{Value, json};

use super::{print, single_thread};
use crate::client::{Client, items, text};
use crate::config::Options;

#[derive(Debug, clap::Args)]
pub struct Template {
    #[command(flatten)]
    options: Options,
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

impl Template {
    pub fn run(self) -> Result<()> {
        single_thread()?.block_on(async { self.verb.run(&Client::find(&self.options)?).await })
    }
}

impl Verb {
    async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Build(build) => build.run(client).await?,
            Self::List { json } => {
                let mut all = Vec::new();
                for list in ["default-templates", "templates", "snapshots"] {
                    all.extend(client.list(&[list], &[]).await?);
                }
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
                    client.delete(&["templates", &name]).await?;
                }
            }
            Self::Prepare { name } => {
                let _spinner =
                    build::spinner(format!("preparing {name}; the daemon's log has the details"));
                client.post(&["sandboxd", "v1", "templates", &name, "prepare"], json!({})).await?;
            }
            Self::Prune => client.delete(&["sandboxd", "v1", "build-cache"]).await?,
        }
        Ok(())
    }
}

fn row(template: &Value) -> [String; 5] {
    if let Some((name, tag)) = text(&template["snapshotID"]).rsplit_once(':') {
        return [name, "snapshot", "-", "-", tag].map(String::from);
    }
    [
        text(&template["templateID"]).into(),
        text(&template["buildStatus"]).into(),
        template["cpuCount"].to_string(),
        template["memoryMB"].to_string(),
        items(&template["tags"]).iter().map(text).collect::<Vec<_>>().join(","),
    ]
}
