//! The parts of the daemon that builds and pulls use.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{BuildSettings, KeyedLocks};
use sandboxd_converter::{Converter, Kind, Limits};
use sandboxd_oci::{Chunks, Digest};
use sandboxd_store::{Store, TeamId};
use sandboxd_templates::Templates;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::cache::{BuildCache, Scratch};

/// How many layers one team converts at once, and how many manifests it reads.
const TURNS_PER_TEAM: usize = 4;

#[derive(Debug)]
pub struct BuildTools {
    pub settings: BuildSettings,
    pub store: Store,
    pub admission: Arc<Admission>,
    pub artifacts: Arc<Artifacts>,
    pub templates: Arc<Templates>,
    pub cache: Arc<BuildCache>,
    pub converter: Arc<Converter>,
    pub turns: Turns,
}

#[derive(Debug, Default)]
pub struct Turns {
    /// By a layer's key in the team's cache.
    pub(crate) of_layers: KeyedLocks<(TeamId, String)>,
    pub(crate) to_describe: TeamTurns,
    to_convert: TeamTurns,
}

#[derive(Debug, Default)]
pub(crate) struct TeamTurns(Mutex<HashMap<TeamId, Arc<Semaphore>>>);

impl TeamTurns {
    pub async fn take(&self, team: &TeamId) -> Result<OwnedSemaphorePermit> {
        let new = || Semaphore::new(TURNS_PER_TEAM).into();
        let turns = self.0.lock().entry(team.clone()).or_insert_with(new).clone();
        Ok(turns.acquire_owned().await?)
    }
}

impl BuildTools {
    /// The most that a layer or an archive of the team's may hold now.
    pub(crate) fn room(&self, team: &TeamId) -> Result<Limits> {
        self.admission.check_storage(team, 0)?;
        let bytes = (u64::from(self.settings.max_unpacked_mib) << 20)
            .min(self.admission.storage_left(team));
        Ok(Limits { bytes, files: self.settings.max_files.into() })
    }

    /// Makes a layer in `scratch`, and returns it with the digest of its tar. `tar` is awaited once
    /// it is the team's turn.
    pub(crate) async fn convert(
        &self,
        team: &TeamId,
        kind: Kind,
        tar: impl Future<Output = Result<Chunks>>,
        scratch: &Scratch,
    ) -> Result<(PathBuf, Digest)> {
        let _turn = self.turns.to_convert.take(team).await?;
        let (room, folder) = (self.room(team)?, scratch.new_folder()?);
        let path = folder.join("layer");
        let convert = Box::pin(self.converter.convert(kind, tar.await?, &path, room));
        let digest = self.admission.claim_storage(team).follow(folder, convert).await?;
        Ok((path, digest))
    }
}
