//! The artifacts on this node's own disk.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use sandboxd_common::Result;
use sandboxd_snapshot::{Snapshot, Template, Tier, TierPool};
use sandboxd_store::TeamId;
use tokio::sync::Mutex;

use crate::loaded::LoadedTemplates;
use crate::replication::{Need, OpenSnapshot, Replication};
use crate::snapshot_stores::SnapshotStores;
use crate::template_store::TemplateStore;

#[derive(Debug)]
pub struct LocalArtifacts {
    pub templates: TemplateStore,
    pub snapshots: SnapshotStores,
    pub loaded: LoadedTemplates,
    /// Copies of mapped files in faster memory.
    pub tiers: TierPool,
    /// Held by garbage collection, since each store has only one set of marks. Installing another
    /// node's artifact holds it too.
    pub collecting: Mutex<()>,
}

impl LocalArtifacts {
    /// This blocks the thread.
    pub fn open(templates: PathBuf, snapshots: PathBuf, tiers: Vec<Tier>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            tiers: TierPool::open(tiers)?,
            snapshots: SnapshotStores::open(snapshots)?,
            templates: TemplateStore::new(templates)?,
            loaded: LoadedTemplates::default(),
            collecting: Mutex::default(),
        }))
    }
}

#[async_trait]
impl Replication for LocalArtifacts {
    async fn open_template(&self, id: &str, _: Need) -> Result<Arc<Template>> {
        self.templates.open(id)
    }

    async fn open_snapshot(
        &self,
        team: &TeamId,
        id: &str,
        build_id: &str,
        _: Need,
    ) -> Result<OpenSnapshot> {
        Ok(OpenSnapshot::local(self.snapshots.get(team, id)?, self.templates.open(build_id)?))
    }

    async fn whole_snapshot(&self, team: &TeamId, id: &str) -> Result<Arc<Snapshot>> {
        self.snapshots.get(team, id)
    }
}
