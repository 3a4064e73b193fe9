//! A new sandbox: find what it starts from, admit it, start its VM, and write its row.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use sandboxd_admission::Size;
use sandboxd_artifacts::{Name, Need};
use sandboxd_common::{Error, Result, Stopwatch, catch_panic, seconds};
use sandboxd_events::{asker, with_asker};
use sandboxd_sandbox::{Resources, RestoreMode, Sandbox, StartSource};
use sandboxd_snapshot::Shape;
use sandboxd_store::{
    SandboxRecord, SandboxSpec, StartRecord, TeamId, now, random_bytes, random_hex,
};
use sandboxd_templates::{Dataset, Resize, Templates};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use crate::Scheduler;
use crate::resize::other_shape;

/// Twice what one request can carry. Without it, a chain of snapshots could add up any amount.
const MAX_ENV_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, Default)]
pub struct Create {
    pub team: TeamId,
    /// The name of a template or of a snapshot.
    pub template: String,
    pub spec: SandboxSpec,
    pub size: Resize,
    /// What it boots in once it has started, since a snapshot's memory fits only its own size.
    pub boot_in: Option<Shape>,
    /// The frozen ones among the spec's volumes.
    pub datasets: Vec<Dataset>,
    /// Whether commands and files need a token.
    pub secure: bool,
    /// Whether the other ports are open without one.
    pub public: bool,
    pub idempotency: Option<Idempotency>,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
    /// That one's parent, and so on.
    pub ancestors: Vec<String>,
}

/// Until a sandbox ends, a create that repeats its key returns it.
#[derive(Clone, Debug)]
pub struct Idempotency {
    pub key: String,
    pub request_digest: String,
}

impl Scheduler {
    /// Fails if no sandbox could run as `spec` asks, whatever it starts from.
    pub fn check(&self, spec: &SandboxSpec) -> Result<()> {
        self.services.admission.deadline(spec.timeout_seconds)?;
        if spec.history {
            self.check_history()?;
        }
        self.services.driver.check(spec)
    }

    pub async fn create(
        self: &Arc<Self>,
        templates: &Arc<Templates>,
        mut request: Create,
    ) -> Result<Arc<Sandbox>> {
        self.check(&request.spec)?;
        let (team, name) = (request.team.clone(), Name::existing(&request.template)?);
        request.template = name.id();

        // A template may have to be captured first. That goes on when the caller is told to come
        // back.
        let wait = templates.longest_wait();
        let late = |_| {
            Error::Preparing(format!(
                "the template '{}' is being prepared for its first use; try again shortly",
                name.id()
            ))
        };
        let Some(template) = timeout(wait, templates.find(&team, &name)).await.map_err(late)??
        else {
            return self.create_from_named_snapshot(templates, &name, request).await;
        };
        let datasets = Some(request.datasets.clone()).filter(|_| !request.spec.volumes.is_empty());
        let sized = templates.adapted(&team, template, request.size, datasets);
        let (template, _variant) = timeout(wait, sized).await.map_err(late)??;
        let sandbox = self.create_from(StartSource::Template(template), request).await?;
        templates.count_spawn(team, name);
        Ok(sandbox)
    }

    async fn create_from_named_snapshot(
        self: &Arc<Self>,
        templates: &Templates,
        name: &Name,
        mut request: Create,
    ) -> Result<Arc<Sandbox>> {
        let artifacts = &self.services.artifacts;
        let (team, store) = (&request.team, &self.services.store);
        let (named, snapshot) = match artifacts
            .open_named_snapshot(team, name, Need::Readable)
            .await
        {
            // Harbor tells a build that is not ready yet by E2B's words.
            Err(Error::NotFound(_)) if store.has_name(team, &name.name).await? => {
                let (id, tag, name) = (name.id(), name.tag(), &name.name);
                let why = format!(
                    "template '{id}' not found: tag '{tag}' does not exist for template '{name}'"
                );
                return Err(Error::NotFound(why));
            }
            opened => opened?,
        };
        request.boot_in = other_shape(templates, &snapshot.template, request.size)?;
        request.spec.env = add_variables(named.env, request.spec.env)?;
        self.create_from(StartSource::Snapshot(snapshot, RestoreMode::Shared), request).await
    }

    /// If the caller hangs up, no sandbox is left, unless it has a key by which to ask again.
    pub async fn create_from(
        self: &Arc<Self>,
        source: StartSource,
        request: Create,
    ) -> Result<Arc<Sandbox>> {
        let (this, (mut reply, created)) = (self.clone(), oneshot::channel());
        // In a task, since only that can tidy up after a caller that hangs up.
        self.services.tasks.spawn(with_asker(
            asker(),
            async move {
                let can_ask_again = request.idempotency.is_some();
                let abandoned = async {
                    tokio::select! {
                        _ = this.services.tasks.stopping() => {}
                        () = reply.closed(), if !can_ask_again => {}
                    }
                };
                let created = catch_panic(this.create_unless(abandoned, source, request)).await;
                let result = created.map_err(Error::from).flatten();
                if let (Err(Ok(unwanted)), false) = (reply.send(result), can_ask_again) {
                    let _ = unwanted.kill().await;
                }
            }
            .in_current_span(),
        ));
        created.await.map_err(|_| Error::stopping())?
    }

    async fn create_unless(
        &self,
        abandoned: impl Future<Output = ()>,
        source: StartSource,
        request: Create,
    ) -> Result<Arc<Sandbox>> {
        let (services, mut watch) = (&self.services, Stopwatch::start());
        let mut _turn = None;
        if let Some(idempotency) = &request.idempotency {
            let turn = self.idempotency_turns.lock((request.team.clone(), idempotency.key.clone()));
            let turn = timeout(seconds(services.admission.limits.queue_seconds), turn).await;
            let busy =
                |_| Error::Busy("a create with this Idempotency-Key is still under way".into());
            _turn = Some(turn.map_err(busy)?);
            if let Some(earlier) = self.created_earlier(&request.team, idempotency).await? {
                return Ok(earlier);
            }
        }
        if request.spec.auto_pause.is_some() {
            services.admission.check_snapshot_quota(&request.team).await?;
        }
        let shape = source.template().manifest.shape;
        let size = Size { cpus: shape.cpus, memory_mib: shape.memory_mib };
        let id = random_id();
        let mut reservation = services.admission.admit_new(&request.team, &id, size).await?;

        let (idempotency_key, request_digest) =
            request.idempotency.map(|given| (given.key, given.request_digest)).unzip();
        let mut record = SandboxRecord {
            id,
            team: request.team,
            spec: request.spec,
            node: services.store.node().into(),
            template_id: request.template,
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            access_token: request.secure.then(random_hex::<32>),
            traffic_token: (!request.public).then(random_hex::<32>),
            idempotency_key,
            request_digest,
            ..SandboxRecord::default()
        };
        let ownership = services.registry.take_ownership(&record.id).expect("the id is new");
        let started = tokio::select! {
            biased;
            () = abandoned => return Err(Error::stopping()),
            started = services.driver.start(&source, &mut record, None, &mut watch) => started?,
        };
        record.started_at = now();
        record.end_at = services.admission.deadline(record.spec.timeout_seconds)?;
        record.first_start = Some(StartRecord {
            at: record.started_at,
            kind: started.kind.into(),
            millis: watch.millis(),
            parent: request.parent,
            ancestors: request.ancestors,
        });
        services.store.insert_sandbox(&record).await.context("recording the sandbox")?;
        reservation.mark_recorded();
        watch.lap("record");
        services.metrics.started(started.kind, &watch);
        services.events.created(&record);
        tracing::info!(
            id = record.id,
            team = &*services.events.team_name(&record.team),
            template = record.template_id,
            kind = started.kind,
            slot = record.slot,
            pid = started.pid,
            millis = watch.millis(),
            "started"
        );
        let resources = Resources {
            vm: Some(started.vm),
            stopped: None,
            reservation: Some(reservation),
            is_new: true,
        };
        let sandbox = services.spawn_task(ownership, record, resources);
        if let Some(shape) = request.boot_in
            && let Err(error) = sandbox.resize(shape).await
        {
            let _ = sandbox.kill().await;
            return Err(error);
        }
        Ok(sandbox)
    }

    async fn created_earlier(
        &self,
        team: &TeamId,
        Idempotency { key, request_digest }: &Idempotency,
    ) -> Result<Option<Arc<Sandbox>>> {
        let Some(record) = self.services.store.sandbox_with_key(team, key).await? else {
            return Ok(None);
        };
        if record.request_digest.as_ref() != Some(request_digest) {
            let message = format!("the Idempotency-Key '{key}' was used for a different request");
            return Err(Error::Conflict(message));
        }
        let ending = || Error::Busy("the sandbox with this Idempotency-Key is just ending".into());
        self.find(&record.id).await?.map(Some).ok_or_else(ending)
    }
}

pub(crate) fn add_variables(
    mut inherited: BTreeMap<String, String>,
    given: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    inherited.extend(given);
    if inherited.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_ENV_BYTES
    {
        return Err(Error::Invalid(format!(
            "envVars and the inherited variables may together have at most {} MiB",
            MAX_ENV_BYTES >> 20
        )));
    }
    Ok(inherited)
}

/// Some of E2B's calls carry nothing but an id, so it must be as hard to guess as a key.
pub fn random_id() -> String {
    data_encoding::BASE32_NOPAD.encode(&random_bytes::<15>()).to_ascii_lowercase()
}
