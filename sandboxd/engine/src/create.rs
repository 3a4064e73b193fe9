//! The start path: admit, take a standby or restore a clone, give it its identity, write its row.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use sandboxd_net::Namespace;
use sandboxd_net::egress::{Attachment, Rules};
use sandboxd_store::{Network, SandboxRecord, TeamId, now, random_bytes, random_hex};
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::time::timeout;

use crate::machine::{Machine, Nameless, Persona};
use crate::metrics::Stopwatch;
use crate::sandbox::{rules, supervise};
use crate::templates::Served;
use crate::{Engine, Error, Sandbox};

#[derive(Clone, Debug)]
pub struct Create {
    pub team: TeamId,
    pub template: String,
    pub timeout_seconds: u32,
    /// If given, these must be the template's own.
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
}

/// While a sandbox runs, a create with its key returns it.
#[derive(Clone, Debug)]
pub struct Idempotency {
    pub key: String,
    pub request_digest: String,
}

/// Makes creates with one key take turns.
#[derive(Debug, Default)]
pub(crate) struct KeyLocks(Mutex<HashMap<(TeamId, String), Weak<KeyLock>>>);

type KeyLock = tokio::sync::Mutex<()>;

impl KeyLocks {
    async fn lock(&self, team: &TeamId, key: &str) -> OwnedMutexGuard<()> {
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
    pub async fn create(self: &Arc<Self>, request: Create) -> Result<Arc<Sandbox>, Error> {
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
            let result = engine.create_unless(request, abandoned).await;
            if let (Err(Ok(unwanted)), false) = (reply.send(result), can_ask_again) {
                let _ = unwanted.kill().await;
            }
        });
        created.await.map_err(|_| Error::stopping())?
    }

    async fn create_unless(
        self: &Arc<Self>,
        request: Create,
        abandoned: impl Future<Output = ()>,
    ) -> Result<Arc<Sandbox>, Error> {
        let mut watch = Stopwatch::start();
        let served = self.template(&request.template)?;
        self.check(&request, &served)?;
        let rules = rules(&request.network)?;
        let mut _turn = None;
        if let Some(idempotency) = &request.idempotency {
            let patience = Duration::from_secs(self.settings.limits.queue_seconds.into());
            let turn =
                timeout(patience, self.key_locks.lock(&request.team, &idempotency.key)).await;
            let busy =
                |_| Error::Busy("a create with this Idempotency-Key is still under way".into());
            _turn = Some(turn.map_err(busy)?);
            if let Some(earlier) = self.earlier(&request.team, idempotency).await? {
                return Ok(earlier);
            }
        }
        let manifest = &served.template.manifest;
        let reservation = self.admission.reserve(&request.team, manifest.shape.memory_mib)?;

        // Some of E2B's calls carry nothing but the id, so it must be as hard to guess as a key.
        let id = data_encoding::BASE32_NOPAD.encode(&random_bytes::<15>()).to_ascii_lowercase();
        let access_token = request.secure.then(random_hex::<32>);
        let mut env = BTreeMap::from(
            [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &id), ("E2B_TEMPLATE_ID", &served.id)]
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        env.extend(request.env);
        let persona = Persona { hostname: id.clone(), access_token: access_token.clone(), env };
        let (machine, egress, kind) = tokio::select! {
            biased;
            () = abandoned => return Err(Error::stopping()),
            started = self.start(&served, persona, &rules, &mut watch) => started?,
        };

        let (lease, started_at) = (machine.vm.jailed.lease(), now());
        let (idempotency_key, request_digest) =
            request.idempotency.map(|given| (given.key, given.request_digest)).unzip();
        let record = SandboxRecord {
            id,
            team: request.team,
            template_id: served.id.clone(),
            build_id: served.build_id.clone(),
            hypervisor: manifest.hypervisor.name.clone(),
            envd_version: manifest.agent.envd_version.clone(),
            cpus: manifest.shape.cpus,
            memory_mib: manifest.shape.memory_mib,
            disk_mib: manifest.shape.disk_mib,
            slot: lease.slot,
            lease: lease.id.clone(),
            access_token,
            traffic_token: (!request.public).then(random_hex::<32>),
            metadata: request.metadata,
            network: request.network,
            idempotency_key,
            request_digest,
            started_at,
            end_at: self.deadline(request.timeout_seconds)?,
            ended: None,
        };
        self.store.insert_sandbox(&record).await.context("recording the sandbox")?;
        let (id, slot, pid) = (record.id.clone(), record.slot, machine.vm.jailed.pid());
        let sandbox = supervise(self, record, machine, egress, reservation);
        watch.lap("record");
        self.metrics.started(kind, &watch);
        tracing::info!(
            id,
            template = served.id,
            kind,
            slot,
            pid,
            millis = watch.millis(),
            "started"
        );
        Ok(sandbox)
    }

    fn check(&self, request: &Create, served: &Served) -> Result<(), Error> {
        self.deadline(request.timeout_seconds)?;
        let shape = served.template.manifest.shape;
        if request.cpus.is_some_and(|cpus| cpus != shape.cpus)
            || request.memory_mib.is_some_and(|mib| mib != shape.memory_mib)
        {
            return Err(Error::Unsupported(format!(
                "the {} template has cpuCount {} and memoryMB {}; other sizes are not supported yet",
                served.id, shape.cpus, shape.memory_mib
            )));
        }
        Ok(())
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

    async fn start(
        &self,
        served: &Served,
        persona: Persona,
        rules: &Rules,
        watch: &mut Stopwatch,
    ) -> Result<(Machine, Option<Attachment>, &'static str), Error> {
        let hand_out = async |clone: Nameless| {
            let namespace = clone.jailed().namespace().clone();
            let identify = clone.identify(persona.clone(), &served.template.manifest.defaults);
            let attach = async {
                // The guest gets its call first, and works on it meanwhile.
                tokio::task::yield_now().await;
                self.attach(&namespace, rules).await
            };
            let (machine, egress) = tokio::join!(identify, attach);
            anyhow::Ok((machine?, egress))
        };
        watch.lap("admit");
        if let Some(standby) = served.standbys.take() {
            match self.cloner.in_time(hand_out(standby)).await {
                Ok((machine, egress)) => {
                    watch.lap("identity");
                    return Ok((machine, egress, "standby"));
                }
                Err(error) => {
                    tracing::warn!("a standby failed, so a new clone takes its place: {error:#}")
                }
            }
        }
        let _turn = self.admission.turn().await?;
        watch.lap("queue");
        let restored = self.cloner.in_time(async {
            hand_out(
                self.cloner.restore(&served.template, served.working_set.clone(), watch).await?,
            )
            .await
        });
        let (machine, egress) = restored.await.context("starting the sandbox")?;
        watch.lap("identity");
        Ok((machine, egress, "on_demand"))
    }

    /// A sandbox starts even if this fails, and its task tries again.
    pub(crate) async fn attach(&self, namespace: &Namespace, rules: &Rules) -> Option<Attachment> {
        let attached = self.egress.attach(namespace, rules).await;
        attached.inspect_err(|error| tracing::warn!("connecting egress: {error}")).ok()
    }
}
