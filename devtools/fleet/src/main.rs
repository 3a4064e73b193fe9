//! Runs many nodes in one process against a real PostgreSQL. Each has the daemon's own scheduler,
//! admission, lease, placement and background work. Only its VMs and its pager are fake.
//!
//! Its arguments are the database's URL, an empty folder and the number of nodes. It then reads
//! lines, and answers each with one of JSON:
//!
//! - `run COUNT` starts that many sandboxes on each node, which stay.
//! - `churn SECONDS CLIENTS MILLIS` has each client create a sandbox and kill it, at most once in so
//!   many milliseconds.

mod driver;
mod node;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_store::{Store, TeamId};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::node::FakeNode;

const STARTS_AT_ONCE: usize = 8;

struct Fleet {
    nodes: Vec<FakeNode>,
    team: TeamId,
}

fn main() -> Result<()> {
    let [url, folder, count] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("give a database's URL, a folder and the number of nodes");
    };
    let log = tracing_subscriber::fmt().with_env_filter("warn");
    log.with_writer(std::io::stderr).init();
    let tokio = tokio::runtime::Runtime::new()?;
    let fleet = Arc::new(tokio.block_on(Fleet::start(url, folder.as_ref(), count.parse()?))?);
    println!("{}", json!({"team": fleet.team}));
    let obey = |line: String| {
        let (verb, rest) = line.split_once(' ').context("that is no command")?;
        match (verb, &rest.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?[..]) {
            ("run", &[count]) => tokio.block_on(fleet.run(count)),
            ("churn", &[seconds, clients, millis]) => {
                let (time, gap) = (Duration::from_secs(seconds), Duration::from_millis(millis));
                tokio.block_on(fleet.churn(time, clients, gap))
            }
            _ => bail!("that is no command"),
        }
    };
    let obeyed =
        std::io::stdin().lines().try_for_each(|line| obey(line?).map(|it| println!("{it}")));
    tokio.shutdown_background();
    let cleaning = try_join_all(fleet.nodes.iter().map(FakeNode::remove_cgroups));
    tokio::runtime::Runtime::new()?.block_on(cleaning)?;
    obeyed
}

impl Fleet {
    async fn start(url: &str, folder: &Path, count: usize) -> Result<Self> {
        let (store, key) = (Store::connect(url, "").await?, Store::generate_key());
        store.add_key("team", &key).await?;
        let team = store.key(key.as_bytes()).await?.context("the key is gone")?.team_id;
        let start = |number| FakeNode::start(url, folder, number);
        let nodes =
            stream::iter(0..count).map(start).buffered(STARTS_AT_ONCE).try_collect().await?;
        Ok(Self { nodes, team })
    }

    async fn run(&self, count: u64) -> Result<Value> {
        let all = self.nodes.iter().flat_map(|node| (0..count).map(move |_| node));
        let create = async |node: &FakeNode| node.create(&self.team).await.map(drop);
        stream::iter(all).map(Ok).try_for_each_concurrent(STARTS_AT_ONCE, create).await?;
        Ok(json!({}))
    }

    async fn churn(self: &Arc<Self>, time: Duration, clients: u64, gap: Duration) -> Result<Value> {
        let (began, mut millis) = (Instant::now(), Vec::new());
        let start = |_| tokio::spawn(self.clone().be_client(began + time, gap));
        for done in try_join_all((0..clients).map(start)).await? {
            millis.extend(done?);
        }
        Ok(json!({"seconds": began.elapsed().as_secs_f64(), "millis": millis}))
    }

    /// Returns how long each create took.
    async fn be_client(self: Arc<Self>, until: Instant, gap: Duration) -> Result<Vec<f64>> {
        sleep(gap.mul_f64(fastrand::f64())).await;
        let mut millis = Vec::new();
        while let began = Instant::now()
            && began < until
        {
            // As behind a load balancer, any node gets the request and places the sandbox.
            let asked = &self.nodes[fastrand::usize(..self.nodes.len())];
            let chosen = asked.node.place(&self.team, "base", None, None).await?;
            let sandbox =
                self.nodes[FakeNode::number_of(&chosen[0].name)?].create(&self.team).await?;
            millis.push(began.elapsed().as_secs_f64() * 1000.0);
            sandbox.kill().await?;
            sleep_until(until.min(began + gap)).await;
        }
        Ok(millis)
    }
}
