//! A new sandbox: find what it starts from, admit it, start it, and write its row.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use sandboxd_store::{
    Keep, Lifecycle, Network, SandboxRecord, StartRecord, TeamId, now, random_bytes, random_hex,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::time::timeout;

use crate::admission::Reservation;
use crate::cluster::Need;
use crate::error::catch_panic;
use crate::metrics::Stopwatch;
use crate::sandbox::{Run, rules, supervise};
use crate::seed::{Seed, Way};
use crate::{Engine, Error, Name, Sandbox};

/// It also passes between nodes, so new fields need a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Create {
    pub team: TeamId,
    pub template: String,
    pub lifecycle: Lifecycle,
    /// For a snapshot, these must be its own if they are given.
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    /// Whether envd asks for a token.
    pub secure: bool,
    /// Whether the other ports are open without one.
    pub public: bool,
    pub network: Network,
    pub idempotency: Option<Idempotency>,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
}

/// While a sandbox runs, a create with its key returns it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Idempotency {
    pub key: String,
    pub request_digest: String,
}

/// Makes a team's requests with one key take turns.
#[derive(Debug, Default)]
pub(crate) struct KeyLocks(Mutex<HashMap<(TeamId, String), Weak<KeyLock>>>);

type KeyLock = tokio::sync::Mutex<()>;

impl KeyLocks {
    pub async fn lock(&self, team: &TeamId, key: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let entry = locks.entry((team.clone(), key.to_owned())).or_default();
            let lock = entry.upgrade().unwrap_or_default();
            *entry = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }
}

impl Engine {
    /// If the caller gives up, so does the start, unless it has a key by which to ask again.
    pub async fn create(self: &Arc<Self>, mut request: Create) -> Result<Arc<Sandbox>, Error> {
        self.deadline(request.lifecycle.timeout_seconds)?;
        rules(&request.network)?;
        if request.lifecycle.auto_pause == Some(Keep::Memory) {
            self.check_saving(self.settings.start.restore)?;
        }
        let name = Name::existing(&request.template)?;
        request.template = name.id();
        if let Some(usual) =
            self.in_time_for_a_create(&name, self.template(&request.team, &name)).await?
        {
            let sized = self.in_size(&request.team, usual, request.cpus, request.memory_mib);
            let (served, team) =
                (self.in_time_for_a_create(&name, sized).await?, request.team.clone());
            let sandbox = self.create_from(Seed::Template(served), request).await?;
            self.count_spawn(team, name);
            return Ok(sandbox);
        }
        let (named, saved) = self.named_snapshot(&request.team, &name, Need::Readable).await?;
        let shape = saved.template.manifest.shape;
        if request.cpus.is_some_and(|cpus| cpus != shape.cpus)
            || request.memory_mib.is_some_and(|mib| mib != shape.memory_mib)
        {
            return Err(Error::Invalid(format!(
                "the snapshot {} has cpuCount {} and memoryMB {}, and can't start with others",
                named.id(),
                shape.cpus,
                shape.memory_mib
            )));
        }
        request.env = named.env.into_iter().chain(request.env).collect();
        self.create_from(Seed::Snapshot(saved, Way::Shared), request).await
    }

    /// A template may have to be built first. That goes on when the caller is told to come back,
    /// which is a little before E2B's clients would give up.
    async fn in_time_for_a_create<T>(
        &self,
        name: &Name,
        served: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let late = |_| {
            Error::Busy(format!(
                "the template '{}' is being prepared for its first use; try again shortly",
                name.id()
            ))
        };
        timeout(self.cloner.timeout * 5 / 6, served).await.map_err(late)?
    }

    pub(crate) async fn create_from(
        self: &Arc<Self>,
        seed: Seed,
        request: Create,
    ) -> Result<Arc<Sandbox>, Error> {
        let (mut reply, created) = oneshot::channel();
        let engine = self.clone();
        self.tasks.spawn(async move {
            let can_ask_again = request.idempotency.is_some();
            let abandoned = async {
                tokio::select! {
                    _ = engine.stopping() => {}
                    () = reply.closed(), if !can_ask_again => {}
                }
            };
            let created = catch_panic(engine.create_unless(seed, request, abandoned)).await;
            let result = created.map_err(Error::from).flatten();
            if let (Err(Ok(unwanted)), false) = (reply.send(result), can_ask_again) {
                let _ = unwanted.kill().await;
            }
        });
        created.await.map_err(|_| Error::stopping())?
    }

    async fn create_unless(
        self: &Arc<Self>,
        seed: Seed,
        request: Create,
        abandoned: impl Future<Output = ()>,
    ) -> Result<Arc<Sandbox>, Error> {
        let mut watch = Stopwatch::start();
        let mut _turn = None;
        if let Some(idempotency) = &request.idempotency {
            let time_limit = Duration::from_secs(self.settings.limits.queue_seconds.into());
            let turn =
                timeout(time_limit, self.key_locks.lock(&request.team, &idempotency.key)).await;
            let busy =
                |_| Error::Busy("a create with this Idempotency-Key is still under way".into());
            _turn = Some(turn.map_err(busy)?);
            if let Some(earlier) = self.earlier(&request.team, idempotency).await? {
                return Ok(earlier);
            }
        }
        if request.lifecycle.auto_pause.is_some() {
            self.check_quota(&request.team).await?;
        }
        let shape = seed.template().manifest.shape;
        let reservation = self.reserve(&request.team, shape.memory_mib).await?;

        let (idempotency_key, request_digest) =
            request.idempotency.map(|given| (given.key, given.request_digest)).unzip();
        let mut record = SandboxRecord {
            id: random_id(),
            team: request.team,
            node: self.store.node().into(),
            template_id: request.template,
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            access_token: request.secure.then(random_hex::<32>),
            traffic_token: (!request.public).then(random_hex::<32>),
            metadata: request.metadata,
            env: request.env,
            network: request.network,
            lifecycle: request.lifecycle,
            idempotency_key,
            request_digest,
            ..SandboxRecord::default()
        };
        let ticket = self.tickets.take(&record.id).expect("the id is new");
        let started = tokio::select! {
            biased;
            () = abandoned => return Err(Error::stopping()),
            started = self.start(&seed, &mut record, None, &mut watch) => started?,
        };
        (record.started_at, record.end_at) =
            (now(), self.deadline(record.lifecycle.timeout_seconds)?);
        let (kind, millis) = (started.kind.to_owned(), watch.millis());
        record.first_start =
            Some(StartRecord { at: record.started_at, kind, millis, parent: request.parent });
        self.store.insert_sandbox(&record).await.context("recording the sandbox")?;
        watch.lap("record");
        self.metrics.started(started.kind, &watch);
        tracing::info!(
            id = record.id,
            template = record.template_id,
            kind = started.kind,
            slot = record.slot,
            pid = started.machine.vm.jailed.pid(),
            millis = watch.millis(),
            "started"
        );
        Ok(supervise(
            self,
            ticket,
            record,
            Some(Run::new(started.machine, started.egress)),
            Some(reservation),
        ))
    }

    /// Nodes don't wait for each other, so a team's starts that overlap may pass its limit.
    pub(crate) async fn reserve(
        &self,
        team: &TeamId,
        memory_mib: u32,
    ) -> Result<Reservation, Error> {
        if let Some(node) = &self.node {
            if node.members.is_draining() {
                return Err(Error::Busy(format!("the node {} is draining", self.store.node())));
            }
            self.admission.check_team(team, self.store.count_elsewhere(team).await?)?;
        }
        self.admission.reserve(team, memory_mib)
    }

    async fn earlier(
        &self,
        team: &TeamId,
        idempotency: &Idempotency,
    ) -> Result<Option<Arc<Sandbox>>, Error> {
        let Some(record) = self.store.sandbox_with_key(team, &idempotency.key).await? else {
            return Ok(None);
        };
        if record.request_digest.as_ref() != Some(&idempotency.request_digest) {
            let message = format!(
                "the Idempotency-Key '{}' was used for a different request",
                idempotency.key
            );
            return Err(Error::Conflict(message));
        }
        let ending = || Error::Busy("the sandbox with this Idempotency-Key is just ending".into());
        self.find(&record.id).map(Some).ok_or_else(ending)
    }
}

/// Some of E2B's calls carry nothing but an id, so it must be as hard to guess as a key.
pub(crate) fn random_id() -> String {
    data_encoding::BASE32_NOPAD.encode(&random_bytes::<15>()).to_ascii_lowercase()
}
