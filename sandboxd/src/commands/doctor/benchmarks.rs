//! Start times and density, for the report. They are taken inside the daemon, so they
//! leave out a client's and the API's share.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use guest_protocol::Meminfo;
use sandboxd_common::Error;
use sandboxd_sandbox::Sandbox;
use sandboxd_store::Keep;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::trial::{Trial, resume, run_in};
use crate::config::Config;

const MOST_ROUNDS: u32 = 20;
const COMMAND: &str = "/bin/true";
/// For standbys and slots to be replaced, and for guests to come to rest.
const REST: Duration = Duration::from_secs(1);

/// Milliseconds, by what was timed.
#[derive(Default)]
struct Times(BTreeMap<String, Vec<f64>>);

impl Times {
    fn add(&mut self, name: impl Into<String>, time: Duration) {
        self.0.entry(name.into()).or_default().push(time.as_secs_f64() * 1000.0);
    }

    fn summary(self) -> Value {
        let summarize = |(name, mut millis): (String, Vec<f64>)| {
            millis.sort_by(f64::total_cmp);
            let at = |percent: usize| millis[(millis.len() * percent).div_ceil(100) - 1];
            (
                name,
                json!({"count": millis.len(), "p50_ms": at(50), "p95_ms": at(95), "max_ms": at(100)}),
            )
        };
        Value::Object(self.0.into_iter().map(summarize).collect())
    }
}

/// A standby hides a start's cost, so each kind of start is timed apart.
struct Start {
    kind: String,
    created: Duration,
    first_command: Duration,
}

impl Start {
    async fn time(trial: &Trial) -> Result<Self> {
        let began = Instant::now();
        let sandbox = trial.create().await?;
        let created = began.elapsed();
        run_in(&sandbox, COMMAND).await?;
        let kind = sandbox.record().first_start.clone().context("it has no start")?.kind;
        Ok(Self { kind, created, first_command: began.elapsed() })
    }

    fn add_to(self, times: &mut Times) {
        times.add(format!("create_{}", self.kind), self.created);
        times.add(format!("first_command_{}", self.kind), self.first_command);
    }
}

pub async fn run(trial: &Trial, config: &Config, count: u32) -> Result<Value> {
    let (mut alone, mut burst) = (Times::default(), Times::default());
    for _ in 0..count.min(MOST_ROUNDS) {
        trial.kill_all().await;
        sleep(REST).await;
        // One more than there are standbys, so that one is restored on demand.
        for _ in 0..=config.start.standbys {
            Start::time(trial).await?.add_to(&mut alone);
        }
        let sandbox = trial.daemon.sandboxes.all().pop().context("its sandboxes have ended")?;
        snapshots(trial, &sandbox, &mut alone).await?;
    }
    trial.kill_all().await;
    sleep(5 * REST).await;

    let available = || Meminfo::read()?.bytes("MemAvailable");
    let (before, began) = (available()?, Instant::now());
    let starts = try_join_all((0..count).map(|_| Start::time(trial))).await?;
    let seconds = began.elapsed().as_secs_f64();
    starts.into_iter().for_each(|start| start.add_to(&mut burst));
    sleep(5 * REST).await;
    let taken = before.saturating_sub(available()?);
    let (sandboxes, mut uses) = (trial.daemon.sandboxes.all(), Vec::new());
    for sandbox in &sandboxes {
        uses.push(sandbox.reach().await?.memory().await?);
    }
    let each = |total: u64| total / u64::from(count);
    let (hypervisor, record) = (trial.daemon.driver.hypervisor(), sandboxes[0].record());
    Ok(json!({
        "hypervisor": hypervisor,
        "emulated": hypervisor.is_emulated(),
        "sandbox": {"cpus": record.cpus, "memory_mib": record.memory_mib},
        "one_at_a_time": alone.summary(),
        "at_once": {"sandboxes": count, "seconds": seconds, "times": burst.summary()},
        "bytes_per_idle_sandbox": {
            "guest_private": each(uses.iter().map(|it| it.guest_private_bytes).sum()),
            "private": each(uses.iter().map(|it| it.private_bytes).sum()),
            "proportional": each(uses.iter().map(|it| it.proportional_bytes).sum()),
            "page_tables": each(uses.iter().map(|it| it.page_table_bytes).sum()),
            "of_hosts_available": each(taken),
        },
    }))
}

async fn snapshots(trial: &Trial, sandbox: &Sandbox, times: &mut Times) -> Result<()> {
    let began = Instant::now();
    match sandbox.pause(Keep::Memory).await {
        Err(Error::Unsupported(_)) => return Ok(()),
        paused => paused.map(|()| times.add("pause", began.elapsed()))?,
    }
    let began = Instant::now();
    resume(sandbox).await?;
    times.add("resume", began.elapsed());
    let began = Instant::now();
    trial.fork(sandbox).await?;
    times.add("fork", began.elapsed());
    Ok(())
}
