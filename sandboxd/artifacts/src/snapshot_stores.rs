//! This node's snapshots. Each team has a store of its own, so that teams share no pages.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use sandboxd_common::Result;
use sandboxd_snapshot::{Refused, Snapshot, SnapshotStore};
use sandboxd_store::TeamId;
use tokio::task::spawn_blocking;

#[derive(Debug)]
pub struct SnapshotStores {
    folder: PathBuf,
    by_team: Mutex<HashMap<TeamId, Arc<SnapshotStore>>>,
    /// Two stores for one folder would each delete what the other holds.
    creating: tokio::sync::Mutex<()>,
}

impl SnapshotStores {
    pub(crate) fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let mut by_team = HashMap::new();
        for team in
            fs::read_dir(&folder).with_context(|| format!("reading {}", folder.display()))?
        {
            let team = team?;
            if let Some(id) =
                team.file_name().to_str().filter(|name| name.parse::<uuid::Uuid>().is_ok())
            {
                by_team.insert(id.to_owned().into(), SnapshotStore::open(team.path())?);
            }
        }
        Ok(Self { folder, by_team: by_team.into(), creating: Default::default() })
    }

    /// A team's store, which is created if the team has none.
    pub async fn of(&self, team: &TeamId) -> Result<Arc<SnapshotStore>> {
        if let Some(store) = self.existing(team) {
            return Ok(store);
        }
        let _alone = self.creating.lock().await;
        if let Some(store) = self.existing(team) {
            return Ok(store);
        }
        let folder = self.folder.join(team.as_str());
        let store = spawn_blocking(move || SnapshotStore::open(folder)).await??;
        self.by_team.lock().insert(team.clone(), store.clone());
        Ok(store)
    }

    pub fn get(&self, team: &TeamId, id: &str) -> Result<Arc<Snapshot>> {
        let found =
            self.existing(team).and_then(|store| store.get(id)).context("its folder is missing");
        Ok(found.context(Refused::Damaged(id.into()))?)
    }

    /// Every snapshot's team and id.
    pub async fn list(&self) -> Result<Vec<(TeamId, String)>> {
        let (by_team, mut all) = (self.by_team.lock().clone(), Vec::new());
        let list = move || {
            for (team, store) in by_team {
                for id in store.ids()? {
                    all.push((team.clone(), id?));
                }
            }
            anyhow::Ok(all)
        };
        Ok(spawn_blocking(list).await?.context("listing the snapshots")?)
    }

    pub fn existing(&self, team: &TeamId) -> Option<Arc<SnapshotStore>> {
        self.by_team.lock().get(team).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<SnapshotStore>> {
        self.by_team.lock().values().cloned().collect()
    }
}
