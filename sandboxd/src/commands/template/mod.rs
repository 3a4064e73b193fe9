//! `sandboxd template`. It calls a running daemon.

mod build;

use std::io::Write;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use super::single_thread;
use crate::client::{Client, send};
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
    /// List the stock templates and the team's
    #[command(visible_alias = "ls")]
    List {
        #[arg(long)]
        json: bool,
    },
    /// Remove templates, or one tag of each. Their sandboxes run on
    Rm {
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
    },
    /// Do now what the first create from a template would wait for, such as building code-interpreter-v1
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
        let call = async |method, path: &[&str]| send(client.request(method, path)).await;
        match self {
            Self::Build(build) => build.run(client).await?,
            Self::List { json } => {
                let lists = [
                    call(Method::GET, &["default-templates"]).await?,
                    call(Method::GET, &["templates"]).await?,
                ];
                let all: Vec<_> = lists.iter().filter_map(Value::as_array).flatten().collect();
                let text = if json { serde_json::to_string_pretty(&all)? } else { table(&all) };
                writeln!(std::io::stdout(), "{text}")?;
            }
            Self::Rm { names } => {
                for name in names {
                    call(Method::DELETE, &["templates", &name]).await?;
                }
            }
            Self::Prepare { name } => {
                let _spinner =
                    build::spinner(format!("preparing {name}; the daemon's log has the details"));
                call(Method::POST, &["sandboxd", "v1", "templates", &name, "prepare"]).await?;
            }
            Self::Prune => drop(call(Method::DELETE, &["sandboxd", "v1", "build-cache"]).await?),
        }
        Ok(())
    }
}

fn table(templates: &[&Value]) -> String {
    let width = templates.iter().map(|it| text(&it["templateID"]).len()).max().unwrap_or(0);
    let row = |[name, status, cpus, memory, tags]: [&str; 5]| {
        format!("{name:width$}  {status:10}{cpus:6}{memory:8}{tags}").trim_end().to_owned()
    };
    let rows = templates.iter().map(|it| {
        let tags: Vec<_> = it["tags"].as_array().into_iter().flatten().map(text).collect();
        row([
            text(&it["templateID"]),
            text(&it["buildStatus"]),
            &it["cpuCount"].to_string(),
            &it["memoryMB"].to_string(),
            &tags.join(","),
        ])
    });
    [row(["NAME", "STATUS", "CPUS", "MIB", "TAGS"])]
        .into_iter()
        .chain(rows)
        .collect::<Vec<_>>()
        .join("\n")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
