//! Opens templates and snapshots on whichever node they are, and keeps this node's own durable.

mod durability;
mod marks;
mod remote;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use async_trait::async_trait;
use sandboxd_admission::Admission;
use sandboxd_artifacts::{LocalArtifacts, Need, OpenSnapshot, Replication};
use sandboxd_common::{Error, KeyedLocks, Result, Tasks, seconds};
use sandboxd_snapshot::{Isolation, Snapshot, Template};
use sandboxd_store::{Artifact, OwnReplica, Store, TeamId};
use tokio::sync::Notify;

use self::marks::Marks;
use self::remote::Remotes;
use crate::cluster::Cluster;
use crate::exchange::Missing;
use crate::settings::Fetch;

const IDS_PER_QUERY: u16 = 1000;

#[derive(Clone, Debug)]
pub struct Replicator {
    cluster: Arc<Cluster>,
    local: Arc<LocalArtifacts>,
    store: Store,
    admission: Arc<Admission>,
    tasks: Tasks,
    /// Whether a VM may start before all of its snapshot is here.
    fetches_on_demand: bool,
    remotes: Arc<Remotes>,
    /// One caller at a time opens or describes each artifact.
    turns: Arc<KeyedLocks<String>>,
    /// Its replicas that may not be durable yet, and those that may not be whole or here any more.
    undurable: Arc<Marks>,
    unsettled: Arc<Marks>,
    /// Set once those two have had all that the last daemon left.
    has_marked_all: Arc<tokio::sync::OnceCell<()>>,
    pub(crate) awaiting_upload: Arc<AtomicU64>,
    /// Notified when an artifact may be due to be described, and when one has been.
    pub(crate) referenced: Arc<Notify>,
    pub(crate) described: Arc<Notify>,
}

impl Replicator {
    pub fn new(
        cluster: Arc<Cluster>,
        local: Arc<LocalArtifacts>,
        store: Store,
        admission: Arc<Admission>,
        isolation: Isolation,
        tasks: Tasks,
    ) -> Self {
        Self {
            // A container reads all of a snapshot anyway, and the host mounts its layers.
            fetches_on_demand: cluster.settings.fetch == Fetch::OnDemand
                && isolation == Isolation::Vm,
            cluster,
            local,
            store,
            admission,
            tasks,
            remotes: Arc::default(),
            turns: Arc::default(),
            undurable: Arc::default(),
            unsettled: Arc::default(),
            has_marked_all: Arc::default(),
            awaiting_upload: Arc::default(),
            referenced: Arc::default(),
            described: Arc::default(),
        }
    }

    async fn register(&self, artifact: &Artifact) -> Result<()> {
        let added = self.store.add_artifact(artifact).await;
        self.undurable.add([artifact.id.clone()]);
        Ok(added?)
    }

    async fn mark_all_once(&self) -> anyhow::Result<()> {
        let mark = async || {
            let mut after = String::new();
            while let ids = self.store.own_replica_ids(&after, IDS_PER_QUERY.into()).await?
                && let Some(last) = ids.last()
            {
                after.clone_from(last);
                self.undurable.add(ids.clone());
                self.unsettled.add(ids);
            }
            Ok(())
        };
        self.has_marked_all.get_or_try_init(mark).await.copied()
    }

    /// Of these artifacts, those of which this node is a replica. Templates come first.
    async fn own_replicas(&self, among: &[String]) -> Result<Vec<OwnReplica>> {
        let mut found = Vec::new();
        for some in among.chunks(IDS_PER_QUERY.into()) {
            found.extend(self.store.own_replicas(some).await?);
        }
        found.sort_by_key(|it| it.artifact.snapshot_of.is_some());
        Ok(found)
    }

    /// Keeps this node's templates on the shared device, if it has one.
    pub(crate) async fn fill_device(&self) -> anyhow::Result<()> {
        let exchange = &self.cluster.exchange;
        let Some(device) = &exchange.device else { return Ok(()) };
        let Some(has_changed) = device.is_due().await else { return Ok(()) };
        let (store, mut files) = (&self.local.templates, BTreeSet::new());
        // Holding them would keep them from garbage collection.
        for template in store.list()?.iter().flat_map(|id| Template::open(store.folder.join(id))) {
            let paths = template.mapped_files().map(|name| template.folder.join(name));
            files.extend(paths.filter_map(|path| exchange.id_of(&path)));
        }
        device.update(&Vec::from_iter(files), &exchange.file_store, has_changed).await
    }
}

#[async_trait]
impl Replication for Replicator {
    async fn open_template(&self, id: &str, need: Need) -> Result<Arc<Template>> {
        match self.local.templates.open(id) {
            Ok(template) => Ok(template),
            Err(_) => self.remote_template(id, need).await.map_err(explain),
        }
    }

    async fn open_snapshot(
        &self,
        team: &TeamId,
        id: &str,
        build_id: &str,
        need: Need,
    ) -> Result<OpenSnapshot> {
        let own = self.local.snapshots.get(team, id);
        // Children that come later share the image of the first, for as long as that is mapped.
        if own.is_err() || self.remotes.has(id) && self.may_be_partial(need) {
            let template = self.open_template(build_id, need).await?;
            let remote = self.remote_snapshot(team, id, need).await.map_err(explain)?;
            if let Some((snapshot, memory)) = remote {
                return Ok(OpenSnapshot { snapshot, template, remote_memory: Some(memory) });
            }
        }
        let snapshot = self.local.snapshots.get(team, id)?;
        let boots = snapshot.origin().map_or(true, |(_, hypervisor)| hypervisor.is_none());
        let template = self.open_template(build_id, if boots { Need::Whole } else { need }).await?;
        Ok(OpenSnapshot::local(snapshot, template))
    }

    async fn whole_snapshot(&self, team: &TeamId, id: &str) -> Result<Arc<Snapshot>> {
        if let Ok(snapshot) = self.local.snapshots.get(team, id) {
            return Ok(snapshot);
        }
        self.remote_snapshot(team, id, Need::Whole).await.map_err(explain)?;
        self.local.snapshots.get(team, id)
    }

    async fn register_template(&self, template: &Template) -> Result<()> {
        self.register(&Artifact { id: template.id(), ..Artifact::default() }).await
    }

    async fn register_snapshot(&self, team: &TeamId, snapshot: &Snapshot) -> Result<()> {
        let (build, hypervisor) = snapshot.origin()?;
        let artifact = Artifact {
            id: snapshot.id.clone(),
            snapshot_of: Some((team.clone(), build)),
            machine: hypervisor.map(|it| serde_json::json!(it)),
            ..Artifact::default()
        };
        self.register(&artifact).await
    }

    async fn publish(&self, snapshot: &OpenSnapshot) -> Result<()> {
        self.describe(&snapshot.template.id()).await?;
        self.describe(snapshot.id()).await?;
        self.share_memory(snapshot).await
    }

    fn references_changed(&self) {
        self.referenced.notify_one();
    }

    async fn retained(&self, among: &[String]) -> Result<Vec<String>> {
        let cached_for = seconds(self.cluster.settings.cache_seconds);
        let is_kept = |it: &OwnReplica| match it.artifact.is_durable {
            true => it.is_used && it.age < cached_for,
            false => it.is_used || it.is_awaited,
        };
        let replicas = self.own_replicas(among).await?;
        Ok(replicas.into_iter().filter(is_kept).map(|it| it.artifact.id).collect())
    }

    fn removed(&self, ids: &[String]) {
        self.unsettled.add(ids.iter().cloned());
    }

    fn shared_copy(&self, original: &Path) -> Option<PathBuf> {
        let exchange = &self.cluster.exchange;
        if exchange.shared.is_none() && exchange.device.is_none() {
            return None;
        }
        exchange.shared_copy(&self.remotes.file_id(original).or_else(|| exchange.id_of(original))?)
    }
}

/// The causes of a failed fetch name the operator's hosts, so they go only to the log.
fn explain(error: anyhow::Error) -> Error {
    let Some(missing) = error.downcast_ref::<Missing>() else {
        return error.into();
    };
    tracing::warn!("{error:#}");
    match missing {
        Missing::Gone(_) => Error::Gone(missing.to_string()),
        _ => Error::Unavailable(format!("{missing}; try again later")),
    }
}
