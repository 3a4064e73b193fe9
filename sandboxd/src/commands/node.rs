//! `sandboxd node`. It works on the cluster's database, so it runs wherever that can be reached.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sandboxd_store::{NodeRecord, Store};
use serde_json::json;

use super::{print, require_root, single_thread};
use crate::config::Options;
use crate::data_dir::DataDir;
use crate::identity;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Node {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// List the cluster's nodes
    #[command(visible_alias = "list")]
    Ls {
        /// Print a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Move every sandbox off a node, with its memory, and wait until the node may be stopped
    Drain {
        name: String,
        /// Fail after so many seconds. The node goes on draining
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<u64>,
    },
    /// Let a node take sandboxes again
    Undrain { name: String },
    /// Forget a node that is down. Snapshots that only it had are given up
    Rm { name: String },
    /// Move this data folder's database into the cluster's, while its daemon is stopped
    Import,
    /// Give the blank device in cluster.shared_device to this cluster. One of its hosts does this
    FormatDevice,
}

impl Node {
    pub fn run(self) -> Result<()> {
        let config = self.options.load()?;
        let url = config.database_url.as_deref().context(
            "this is for a cluster, and the config has no database_url; pass a node's --config",
        )?;
        single_thread()?.block_on(async {
            let store = || Store::connect(url, "");
            match self.verb {
                Verb::Ls { json } => list(&store().await?, json).await,
                Verb::Drain { name, timeout } => {
                    drain(&store().await?, &name, timeout.map(Duration::from_secs)).await
                }
                Verb::Undrain { name } => {
                    let store = store().await?;
                    Ok(store.set_draining(&find(&store, &name).await?.name, false).await?)
                }
                Verb::Rm { name } => {
                    let store = store().await?;
                    ensure!(
                        store.remove_node(&find(&store, &name).await?.name).await?,
                        "the node {name} is up, or others have yet to take its sandboxes; drain it \
                         and stop it first"
                    );
                    Ok(())
                }
                Verb::FormatDevice => {
                    let device = config.cluster.shared_device.as_ref();
                    let device = device.context("the config has no cluster.shared_device")?;
                    let cluster_id = identity::cluster_id(&store().await?).await?;
                    sandboxd_cluster::format_device(device, &cluster_id)?;
                    print::line("Each node uses the device from its next start.")
                }
                Verb::Import => {
                    require_root()?;
                    DataDir::existing(&config.data_dir)?;
                    let (data, _lock) = DataDir::claim(&config.data_dir)?;
                    let imported = identity::import(&data, &config, url).await?;
                    for (old, new) in imported.renamed {
                        print::line(&format!("The cluster has a team '{old}', so this one is now '{new}'."))?;
                    }
                    print::line(&format!(
                        "Moved {} rows. Start this node, and it uploads its templates and snapshots.",
                        imported.rows
                    ))
                }
            }
        })
    }
}

async fn find(store: &Store, name: &str) -> Result<NodeRecord> {
    let found = store.nodes().await?.into_iter().find(|it| it.name.eq_ignore_ascii_case(name));
    found.with_context(|| format!("the cluster has no node '{name}'; see `sandboxd node ls`"))
}

fn state(node: &NodeRecord) -> &'static str {
    match (node.is_up, node.has_lease, node.is_draining) {
        (false, ..) => "down",
        (_, false, _) => "silent",
        (.., true) if node.report.left_to_drain.as_ref().is_some_and(Vec::is_empty) => "drained",
        (.., true) => "draining",
        _ if node.report.is_ready => "ready",
        _ => "not ready",
    }
}

async fn list(store: &Store, as_json: bool) -> Result<()> {
    let views = store.nodes().await?.into_iter().map(|node| {
        let count = |count: usize| if node.is_up { count } else { 0 };
        json!({
            "name": node.name,
            "state": state(&node),
            "address": node.address,
            "runtime": node.machine["name"],
            "running": count(node.report.running),
            "paused": count(node.report.paused),
            "loadPercent": node.report.load_percent,
            "version": node.report.version,
        })
    });
    if as_json {
        return print::json(&views.collect::<Vec<_>>());
    }
    let keys =
        ["name", "state", "address", "runtime", "running", "paused", "loadPercent", "version"];
    let text = |it: &serde_json::Value| it.as_str().map_or_else(|| it.to_string(), Into::into);
    let head = ["NAME", "STATE", "ADDRESS", "RUNTIME", "RUNNING", "PAUSED", "LOAD %", "VERSION"];
    print::table(head, views.map(|view| keys.map(|key| text(&view[key]))))
}

async fn drain(store: &Store, name: &str, time_limit: Option<Duration>) -> Result<()> {
    store.set_draining(&find(store, name).await?.name, true).await?;
    let (started, mut said) = (Instant::now(), Vec::new());
    loop {
        match find(store, name).await {
            Err(error)
                if error.downcast_ref().is_some_and(sandboxd_store::Error::is_unavailable) => {}
            Err(error) => return Err(error),
            Ok(node) if !node.is_up => {
                bail!("the node {name} is down, and others have its sandboxes")
            }
            Ok(node) if !node.is_draining => bail!("the node {name} has been undrained"),
            Ok(node) if state(&node) == "drained" => {
                return print::line(&format!("The node {name} is drained, and may be stopped."));
            }
            Ok(node) => {
                let left = node.report.left_to_drain.unwrap_or_default();
                let news = left.iter().filter(|line| !said.contains(*line));
                news.map(|line| print::inert(line)).try_for_each(|line| print::line(&line))?;
                said = left;
            }
        }
        ensure!(
            time_limit.is_none_or(|time_limit| started.elapsed() < time_limit),
            "the node {name} is still draining; `sandboxd node undrain {name}` stops that"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
