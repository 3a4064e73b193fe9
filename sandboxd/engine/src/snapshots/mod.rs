//! Every team's snapshots, and the removal of those that nothing needs.

mod names;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sandboxd_snapshot::{Refused, Snapshot, SnapshotStore};
use sandboxd_store::TeamId;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Engine;

#[derive(Debug)]
pub struct SnapshotStores {
    folder: PathBuf,
    by_team: Mutex<HashMap<String, Arc<SnapshotStore>>>,
    /// Something may have become garbage.
    pub released: Notify,
}

impl SnapshotStores {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let mut by_team = HashMap::new();
        for team in
            fs::read_dir(&folder).with_context(|| format!("reading {}", folder.display()))?
        {
            let team = team?;
            if let Some(id) =
                team.file_name().to_str().filter(|name| name.parse::<uuid::Uuid>().is_ok())
            {
                by_team.insert(id.to_owned(), SnapshotStore::open(team.path())?);
            }
        }
        Ok(Self { folder, by_team: by_team.into(), released: Notify::new() })
    }

    pub fn of(&self, team: &TeamId) -> Result<Arc<SnapshotStore>> {
        let (mut by_team, id) = (self.by_team.lock(), team.as_str());
        if !by_team.contains_key(id) {
            by_team.insert(id.to_owned(), SnapshotStore::open(self.folder.join(id))?);
        }
        Ok(by_team[id].clone())
    }

    pub fn get(&self, team: &TeamId, id: &str) -> Result<Arc<Snapshot>> {
        self.of(team)?.get(id).context("its folder is missing").context(Refused::Damaged(id.into()))
    }

    /// Every snapshot's team and id.
    pub fn list(&self) -> Vec<(TeamId, String)> {
        let by_team = self.by_team.lock().clone();
        let ids = by_team.into_iter().flat_map(|(team, snapshot_store)| {
            snapshot_store.ids().into_iter().map(move |id| (team.clone().into(), id))
        });
        ids.collect()
    }

    fn all(&self) -> Vec<Arc<SnapshotStore>> {
        self.by_team.lock().values().cloned().collect()
    }
}

impl Engine {
    pub(crate) async fn collect_snapshots(self: &Arc<Self>) -> Result<()> {
        let _alone = self.catalog.collecting.lock().await;
        let marked: Vec<_> = self
            .snapshot_stores
            .all()
            .into_iter()
            .map(|snapshot_store| (snapshot_store.mark_unused(), snapshot_store))
            .collect();
        if marked.is_empty() {
            return Ok(());
        }
        let (mut in_use, engine) = (self.store.snapshots_in_use().await?, self.clone());
        in_use.extend(self.kept_for_cluster().await?);
        // After a write that only seemed to fail, a row is ahead of its sandbox for a while.
        in_use.extend(self.all().iter().filter_map(|it| Some(it.record().base.clone()?.snapshot)));
        spawn_blocking(move || {
            let unused_for = Duration::from_secs(engine.settings.start.standby_idle_seconds.into());
            engine.pool.trim_images(unused_for, |id| in_use.contains(id));
            for (mut ids, snapshot_store) in marked {
                ids.retain(|id| !in_use.contains(id));
                snapshot_store.remove(&ids)?;
            }
            Ok(())
        })
        .await?
    }

    pub(crate) async fn keep_compressing(self: Arc<Self>) {
        let unused_for =
            Duration::from_secs(self.settings.pause.compress_after_seconds.get().into());
        loop {
            sleep(unused_for / 8).await;
            for snapshot_store in self.snapshot_stores.all() {
                if let Ok(Err(error)) =
                    spawn_blocking(move || snapshot_store.compress(unused_for)).await
                {
                    tracing::warn!("{error:#}");
                }
            }
        }
    }
}
