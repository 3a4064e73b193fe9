//! Takes a real sandbox through its life, in a daemon of its own beside any other that runs.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use sandboxd_common::{Error, Stop};
use sandboxd_jail::Refusals;
use sandboxd_runtime::{Host, Selection};
use sandboxd_sandbox::{Connect, Sandbox};
use sandboxd_scheduler::{Create, Fork};
use sandboxd_snapshot::Tier;
use sandboxd_store::{Keep, Network, SandboxSpec, Store, TeamId};
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use super::{Findings, benchmarks};
use crate::commands::allow_many_files;
use crate::config::Config;
use crate::daemon::{Daemon, Options};
use crate::data_dir::DataDir;
use crate::logging::LogFormat;
use crate::runtimes::Runtimes;

/// Its jails' ids lie this far from the daemon's first, which leaves that one room for its own.
const UID_OFFSET: u32 = 500_000;
const CONTAINER_ID_OFFSET: u32 = 10_000 * sandboxd_jail::CONTAINER_IDS;
const TIMEOUT_SECONDS: u32 = 24 * 3600;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
const WRITE: &str = "echo kept > ~/file && sync && echo kept > /dev/shm/file";
const READ: &str = "grep -q kept ~/file && grep -q kept /dev/shm/file";

pub struct Trial {
    pub daemon: Daemon,
    team: TeamId,
    refusals: Refusals,
}

/// With a `count`, it goes on to the benchmarks, and returns their figures.
pub fn run(
    mut config: Config,
    host: &Host,
    selection: &Selection,
    count: Option<u32>,
    findings: &mut Findings,
) -> Result<Value> {
    config.first_uid += UID_OFFSET;
    // Containers' ids must stay below 2^31.
    config.container.first_id = match config.container.first_id {
        low @ ..1_400_000_000 => low + CONTAINER_ID_OFFSET,
        high => high - CONTAINER_ID_OFFSET,
    };
    config.builds.in_containers = false;
    config.pause = Default::default();
    let limits = &mut config.limits;
    (limits.sandboxes, limits.sandboxes_per_team) = (u32::MAX, u32::MAX);
    (limits.cpus_per_team, limits.memory_mib_per_team) = (None, None);
    limits.storage_mib_per_team = None;
    (limits.queued_starts, limits.queue_seconds) = (usize::from(u16::MAX), TIMEOUT_SECONDS);
    (limits.max_timeout_seconds, limits.memory_overcommit) = (TIMEOUT_SECONDS, Some(1000.0));
    if count.is_none() {
        (config.start.standbys, config.start.spare_slots) = (0, 0);
    }
    allow_many_files()?;
    let runtimes = match Runtimes::open(&config, host, selection) {
        Ok(runtimes) => runtimes,
        Err(error) => {
            findings.required("hypervisor", Err::<&str, _>(error));
            return Ok(Value::Null);
        }
    };

    let folder = config.data_dir.join("doctor");
    let (data, _lock) = DataDir::claim(&folder)?;
    let tokio = tokio::runtime::Runtime::new()?;
    let measured = tokio.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let trial = Trial::open(&config, &data, runtimes).await?;
        let work = async {
            trial.walk_through(&config, findings).await?;
            let figures = benchmarks::run(&trial, &config, count?);
            trial.step(findings, "benchmarks", figures).await
        };
        let measured = tokio::select! {
            measured = Box::pin(work) => Ok(measured.unwrap_or_default()),
            _ = interrupt.recv() => Err(anyhow!("it was interrupted")),
            _ = terminate.recv() => Err(anyhow!("it was interrupted")),
        };
        trial.kill_all().await;
        trial.daemon.stop(Stop::PauseSandboxes).await;
        measured
    });
    // An image build may still be running on a thread. Its programs die with this process.
    tokio.shutdown_background();
    for tier in Tier::list(&config.pool.tiers, &data.pool()) {
        // One that could not be opened has no folder.
        let _ = fs::remove_dir_all(tier.folder);
    }
    fs::remove_dir_all(&folder).with_context(|| format!("removing {}", folder.display()))?;
    measured
}

impl Trial {
    async fn open(config: &Config, data: &DataDir, runtimes: Runtimes) -> Result<Self> {
        let (store, key, refusals) =
            (data.store().await?, Store::generate_key(), Refusals::default());
        store.add_key("doctor", &key).await?;
        let team = store.key(key.as_bytes()).await?.context("its key is missing")?.team_id;
        let options = Options {
            config,
            data,
            runtimes,
            store,
            cluster: None,
            log_format: LogFormat::Text,
            refusals: Some(refusals.clone()),
        };
        let daemon = Daemon::open(options).await?;
        Ok(Self { daemon, team, refusals })
    }

    /// None once a step has failed.
    async fn walk_through(&self, config: &Config, findings: &mut Findings) -> Option<()> {
        self.step(findings, "boot", self.daemon.prepare(config)).await?;
        self.daemon.set_ready().await;
        let sandbox = self.step(findings, "start", self.create()).await?;
        self.step(findings, "command", run_in(&sandbox, WRITE)).await?;
        let began = Instant::now();
        match sandbox.pause(Keep::Memory).await {
            // The operator has chosen that, or has been told above.
            Err(Error::Unsupported(why)) => {
                findings.optional("pause", Err::<&str, _>(why));
                return Some(());
            }
            paused => self.note(findings, "pause", began, paused.map_err(Into::into))?,
        }
        let resumed = async {
            resume(&sandbox).await?;
            run_in(&sandbox, READ).await
        };
        self.step(findings, "resume", resumed).await?;
        self.step(findings, "fork", async { run_in(&*self.fork(&sandbox).await?, READ).await })
            .await
    }

    async fn step<T>(
        &self,
        findings: &mut Findings,
        name: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        let began = Instant::now();
        self.note(findings, name, began, Box::pin(work).await)
    }

    fn note<T>(
        &self,
        findings: &mut Findings,
        name: &str,
        began: Instant,
        result: Result<T>,
    ) -> Option<T> {
        let explain = |error: &anyhow::Error| match self.refusals.names().join(", ") {
            none if none.is_empty() => anyhow!("{error:#}"),
            calls => anyhow!("{error:#}; its jail refused the system calls {calls}"),
        };
        let took = format!("it took {:.2} s", began.elapsed().as_secs_f64());
        findings.required(name, result.as_ref().map(|_| took).map_err(explain));
        result.ok()
    }

    pub async fn create(&self) -> Result<Arc<Sandbox>> {
        let request = Create {
            team: self.team.clone(),
            template: guest_image::BASE.name.into(),
            spec: SandboxSpec {
                timeout_seconds: TIMEOUT_SECONDS,
                network: Network { allow_internet_access: Some(false), ..Network::default() },
                ..SandboxSpec::default()
            },
            secure: true,
            ..Create::default()
        };
        Ok(self.daemon.scheduler.create(&self.daemon.templates, request).await?)
    }

    pub async fn fork(&self, parent: &Sandbox) -> Result<Arc<Sandbox>> {
        let scheduler = &self.daemon.scheduler;
        let one = Fork { count: 1, timeout_seconds: TIMEOUT_SECONDS, ..Fork::default() };
        let child = scheduler.fork(parent, one, Box::new(scheduler.clone())).await?.pop();
        self.daemon
            .sandboxes
            .find(&child.context("it has no child")??.id)
            .context("its child has ended")
    }

    pub async fn kill_all(&self) {
        join_all(self.daemon.sandboxes.all().iter().map(|sandbox| sandbox.kill())).await;
    }
}

pub async fn resume(sandbox: &Sandbox) -> Result<()> {
    let connect =
        Connect { timeout_seconds: TIMEOUT_SECONDS, own_timeout: false, keep: Keep::Memory };
    Ok(sandbox.connect(connect).await.map(drop)?)
}

pub async fn run_in(sandbox: &Sandbox, script: &str) -> Result<()> {
    let run = async { anyhow::Ok(sandbox.reach().await?.run(&sandbox.record(), script).await?) };
    let done = tokio::time::timeout(COMMAND_TIMEOUT, run).await.map_err(Into::into).flatten();
    let record = sandbox.record();
    match record.paused.as_ref().and_then(|paused| paused.fault.as_ref()) {
        Some(fault) => done.context(fault.clone()),
        None => done,
    }
    .with_context(|| format!("running `{script}`"))
}
