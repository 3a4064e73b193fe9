//! Opens templates and snapshots on whichever node they are, and keeps this node's own durable.

mod durability;
mod remote;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use sandboxd_admission::Admission;
use sandboxd_artifacts::{LocalArtifacts, Need, OpenSnapshot, Replication};
use sandboxd_common::{Error, KeyedLocks, Result, Tasks, seconds};
use sandboxd_snapshot::{Isolation, Snapshot, Template};
use sandboxd_store::{Artifact, OwnReplica, Store, TeamId};
use tokio::sync::Notify;

use self::remote::Remotes;
use crate::cluster::Cluster;
use crate::exchange::Missing;
use crate::settings::Fetch;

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
            referenced: Arc::default(),
            described: Arc::default(),
        }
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
        Ok(self.store.add_artifact(&Artifact { id: template.id(), ..Artifact::default() }).await?)
    }

    async fn register_snapshot(&self, team: &TeamId, snapshot: &Snapshot) -> Result<()> {
        let (build, hypervisor) = snapshot.origin()?;
        let artifact = Artifact {
            id: snapshot.id.clone(),
            snapshot_of: Some((team.clone(), build)),
            machine: hypervisor.map(|it| serde_json::json!(it)),
            ..Artifact::default()
        };
        Ok(self.store.add_artifact(&artifact).await?)
    }

    async fn publish(&self, snapshot: &OpenSnapshot) -> Result<()> {
        self.describe(&snapshot.template.id()).await?;
        self.describe(snapshot.id()).await?;
        self.share_memory(snapshot).await
    }

    fn references_changed(&self) {
        self.referenced.notify_one();
    }

    async fn retained(&self) -> Result<Vec<String>> {
        let cached_for = seconds(self.cluster.settings.cache_seconds);
        let is_kept = |it: &OwnReplica| match it.artifact.is_durable {
            true => it.is_used && it.age < cached_for,
            false => it.is_used || it.is_awaited,
        };
        let replicas = self.store.own_replicas().await?;
        Ok(replicas.into_iter().filter(is_kept).map(|it| it.artifact.id).collect())
    }

    fn shared_copy(&self, original: &Path) -> Option<PathBuf> {
        self.cluster.exchange.shared_copy(original)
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
