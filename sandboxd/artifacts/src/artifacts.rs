//! Finds snapshots by their names, and collects the garbage among snapshots and templates.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_common::Result;
use sandboxd_store::{NamedSnapshot, SnapshotFilter, Store, TeamId};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::local::LocalArtifacts;
use crate::name::Name;
use crate::replication::{Need, OpenSnapshot, Replication};

#[derive(Debug)]
pub struct Artifacts {
    pub local: Arc<LocalArtifacts>,
    /// Opens an artifact, on whichever node it is.
    pub replication: Arc<dyn Replication>,
    /// Notified when an artifact may have become garbage.
    pub released: Notify,
    store: Store,
}

impl Artifacts {
    pub fn new(
        local: Arc<LocalArtifacts>,
        replication: Arc<dyn Replication>,
        store: Store,
    ) -> Arc<Self> {
        Arc::new(Self { local, replication, released: Notify::new(), store })
    }

    /// Says that a row has come to refer to an artifact, and may have ceased to refer to another.
    pub fn references_changed(&self) {
        self.released.notify_one();
        self.replication.references_changed();
    }

    pub async fn find_snapshot(&self, team: &TeamId, name: &Name) -> Result<Option<NamedSnapshot>> {
        let filter = SnapshotFilter {
            name: Some(name.name.clone()),
            tag: Some(name.tag().into()),
            ..SnapshotFilter::default()
        };
        Ok(self.store.snapshots(team, &filter, 1).await?.pop())
    }

    pub async fn open_named_snapshot(
        &self,
        team: &TeamId,
        name: &Name,
        need: Need,
    ) -> Result<(NamedSnapshot, OpenSnapshot)> {
        let find = async || self.find_snapshot(team, name).await?.ok_or_else(|| name.missing());
        let mut named = find().await?;
        loop {
            let (id, build_id) = (&named.snapshot_id, &named.build_id);
            match self.replication.open_snapshot(team, id, build_id, need).await {
                Ok(snapshot) => return Ok((named, snapshot)),
                // The name may have passed to another snapshot just now.
                Err(error) => match find().await? {
                    now if now == named => return Err(error),
                    now => named = now,
                },
            }
        }
    }

    /// Removes the snapshots that nothing needs, and the memory images that nobody has mapped for
    /// `image_idle`. `also_used` is called last, and adds to the snapshots that rows refer to.
    pub async fn collect_snapshots(
        &self,
        image_idle: Duration,
        also_used: impl FnOnce() -> Vec<String>,
    ) -> Result<()> {
        let (_alone, local) = (self.local.collecting.lock().await, self.local.clone());
        let marked: Vec<_> =
            local.snapshots.all().into_iter().map(|store| (store.mark_unused(), store)).collect();
        if marked.is_empty() {
            return Ok(());
        }
        let mut used = self.store.snapshots_in_use().await?;
        used.extend(self.replication.retained().await?);
        used.extend(also_used());
        let remove = move || {
            local.tiers.trim_images(image_idle, |id| used.contains(id));
            for (mut ids, store) in marked {
                ids.retain(|id| !used.contains(id));
                store.remove(&ids)?;
            }
            anyhow::Ok(())
        };
        Ok(spawn_blocking(remove).await??)
    }

    /// Removes the template folders that nothing needs, and says whether there were any.
    pub async fn collect_templates(&self) -> Result<bool> {
        let (_alone, local) = (self.local.collecting.lock().await, self.local.clone());
        let mut marked = local.templates.mark_unused()?;
        if marked.is_empty() {
            return Ok(false);
        }
        let captured = self.store.captured_templates().await?;
        let mut used: HashSet<_> = captured.into_iter().map(|row| row.build_id).collect();
        used.extend(self.store.tagged_folders().await?);
        used.extend(self.store.builds_needed().await?);
        used.extend(self.replication.retained().await?);
        marked.retain(|id| !used.contains(id));
        if marked.is_empty() {
            return Ok(false);
        }
        spawn_blocking(move || marked.iter().try_for_each(|id| local.templates.remove(id)))
            .await??;
        Ok(true)
    }

    /// Compresses the snapshots' pages that nobody has read for `unused_for`. It never returns.
    pub async fn keep_compressing(self: Arc<Self>, unused_for: Duration) {
        loop {
            sleep(unused_for / 8).await;
            for store in self.local.snapshots.all() {
                if let Ok(Err(error)) = spawn_blocking(move || store.compress(unused_for)).await {
                    tracing::warn!("{error:#}");
                }
            }
        }
    }
}
