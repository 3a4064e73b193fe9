//! Finds snapshots by their names, and collects the garbage among snapshots and templates.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandboxd_common::Result;
use sandboxd_snapshot::{Manifest, Shape, SnapshotStore};
use sandboxd_store::{NamedSnapshot, SnapshotFilter, Store, TeamId};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::CollectionLock;
use crate::local::LocalArtifacts;
use crate::name::Name;
use crate::replication::{Need, OpenSnapshot, Replication};

const IDS_PER_QUERY: usize = 2000;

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

    /// Says that a row may have ceased to refer to this snapshot. Without this, garbage collection
    /// finds that out only when the snapshot has its turn.
    pub fn release_snapshot(&self, team: &TeamId, id: &str) {
        drop(self.local.snapshots.get(team, id));
        self.released.notify_one();
    }

    /// Says the same of any number of a team's snapshots.
    pub fn release_snapshots_of(&self, team: &TeamId) {
        self.local.snapshots.existing(team).inspect(|store| store.request_full_sweep());
        self.released.notify_one();
    }

    /// Makes a snapshot with the same files, from which a machine of another size boots.
    pub async fn resized(
        &self,
        team: &TeamId,
        source: OpenSnapshot,
        shape: Shape,
    ) -> Result<OpenSnapshot> {
        let old = self.replication.open_template(&source.template.id(), Need::Whole).await?;
        let template = self.local.templates.allocate(Manifest { shape, ..old.manifest.clone() });
        let (store, new) = (self.local.snapshots.of(team).await?, template.clone());
        let link = move || {
            new.link_from(&old)?;
            source.snapshot.with_template(store, &new)
        };
        let snapshot = spawn_blocking(link).await?.context("resizing the snapshot")?;
        self.replication.register_template(&template).await?;
        self.replication.register_snapshot(team, &snapshot).await?;
        Ok(OpenSnapshot::local(snapshot, template))
    }

    /// What it returns lacks the variables.
    pub async fn find_snapshot(&self, team: &TeamId, name: &Name) -> Result<Option<NamedSnapshot>> {
        self.read_name(team, name, false).await
    }

    async fn read_name(
        &self,
        team: &TeamId,
        name: &Name,
        with_env: bool,
    ) -> Result<Option<NamedSnapshot>> {
        let filter = SnapshotFilter {
            name: Some(name.name.clone()),
            tag: Some(name.tag().into()),
            with_env,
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
        let find = async || self.read_name(team, name, true).await?.ok_or_else(|| name.missing());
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

    /// Removes snapshots that nothing needs, and the memory images that nobody has mapped for
    /// `image_idle`. `also_used` is called after each query, and adds to the snapshots that rows
    /// refer to.
    pub async fn collect_snapshots(
        &self,
        image_idle: Duration,
        also_used: impl Fn() -> Vec<String>,
    ) -> Result<()> {
        let Some(_pass) = self.begin_pass()? else {
            return Ok(());
        };
        let (mut stores, mut result) = (self.local.snapshots.all(), Ok(()));
        while !stores.is_empty() && result.is_ok() {
            result = self.collect_batch(stores.clone(), &also_used).await;
            stores.retain(|store| store.is_in_full_sweep());
        }
        let (local, stores) = (self.local.clone(), self.local.snapshots.all());
        let exists = move |id: &str| stores.iter().any(|store| store.has(id));
        spawn_blocking(move || local.tiers.trim_images(image_idle, exists)).await?;
        result
    }

    /// Returns none while a backup holds garbage collection off.
    fn begin_pass(&self) -> Result<Option<CollectionLock>> {
        let lock = CollectionLock::for_pass(&self.local.templates.folder);
        Ok(lock.context("locking the folder of templates")?)
    }

    /// Makes one pass over each store. One that fails holds up no other.
    async fn collect_batch(
        &self,
        stores: Vec<Arc<SnapshotStore>>,
        also_used: &impl Fn() -> Vec<String>,
    ) -> Result<()> {
        let _alone = self.local.collecting.lock().await;
        let mark = |store: Arc<SnapshotStore>| (store.mark_unused(), store);
        let marked: Vec<_> = spawn_blocking(move || stores.into_iter().map(mark).collect()).await?;
        let ids: Vec<_> = marked.iter().flat_map(|(ids, _)| ids).flatten().cloned().collect();
        let mut used = HashSet::new();
        for some in ids.chunks(IDS_PER_QUERY) {
            used.extend(self.store.snapshots_in_use(some).await?);
        }
        let mut unused = Vec::from_iter(ids.into_iter().filter(|id| !used.contains(id)));
        if !unused.is_empty() {
            for some in unused.chunks(IDS_PER_QUERY) {
                used.extend(self.replication.retained(some).await?);
            }
            used.extend(also_used());
            unused.retain(|id| !used.contains(id));
        }
        let remove = move |(ids, store): (io::Result<Vec<_>>, Arc<SnapshotStore>)| {
            store.remove(&Vec::from_iter(ids?.into_iter().filter(|id| !used.contains(id))))
        };
        let remove_all = move || marked.into_iter().map(remove).fold(Ok(()), io::Result::and);
        let removed = spawn_blocking(remove_all).await?;
        self.replication.removed(&unused);
        Ok(removed.context("removing snapshots")?)
    }

    /// Removes the template folders that nothing needs, and says whether there were any.
    pub async fn collect_templates(&self) -> Result<bool> {
        let Some(_pass) = self.begin_pass()? else {
            return Ok(false);
        };
        let (_alone, local) = (self.local.collecting.lock().await, self.local.clone());
        let mut marked = local.templates.mark_unused()?;
        if marked.is_empty() {
            return Ok(false);
        }
        let captured = self.store.captured_templates().await?;
        let mut used: HashSet<_> = captured.into_iter().map(|row| row.build_id).collect();
        used.extend(self.store.tagged_among(&marked).await?);
        used.extend(self.store.builds_needed().await?);
        used.extend(self.replication.retained(&marked).await?);
        marked.retain(|id| !used.contains(id));
        if marked.is_empty() {
            return Ok(false);
        }
        let ids = marked.clone();
        let remove = move || ids.iter().try_for_each(|id| local.templates.remove(id));
        let removed = spawn_blocking(remove).await?;
        self.replication.removed(&marked);
        removed.map(|()| true)
    }

    /// Compresses the snapshots' pages that nobody has read for `unused_for`. It never returns.
    pub async fn keep_compressing(self: Arc<Self>, unused_for: Duration) {
        loop {
            sleep(unused_for / 8).await;
            for store in self.local.snapshots.all() {
                let Ok(Some(_pass)) = self.begin_pass() else {
                    break;
                };
                if let Ok(Err(error)) = spawn_blocking(move || store.compress(unused_for)).await {
                    tracing::warn!("{error:#}");
                }
            }
        }
    }
}
