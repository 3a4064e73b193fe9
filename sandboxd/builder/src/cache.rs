//! The files of the build cache, uploads among them. A build links those that it uses into its own
//! scratch folder, so any of them may be evicted at any time.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use jiff::SignedDuration;
use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{BuildSettings, Error};
use sandboxd_oci::Chunks;
use sandboxd_store::{Store, TeamId, now};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

const TRIM_INTERVAL: Duration = Duration::from_secs(3600);
/// An upload claims its team's storage in steps of this size.
const CLAIM_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct BuildCache {
    kept: PathBuf,
    scratch: PathBuf,
    /// Held from a file's arrival until its row is written, so that no trim removes it meanwhile.
    adding: Mutex<()>,
    pub(crate) changed: Notify,
    settings: BuildSettings,
    store: Store,
    admission: Arc<Admission>,
    artifacts: Arc<Artifacts>,
}

/// A folder that is removed when this is dropped.
#[derive(Debug)]
pub struct Scratch(PathBuf);

#[derive(Debug)]
pub struct CachedFile {
    /// New each time that its key is filled.
    pub id: String,
    pub path: PathBuf,
}

impl Scratch {
    pub fn new_path(&self) -> PathBuf {
        self.0.join(uuid::Uuid::new_v4().to_string())
    }

    pub fn new_folder(&self) -> Result<PathBuf> {
        let path = self.new_path();
        Ok(fs::create_dir(&path).map(|()| path)?)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.0);
        // A program that was just killed may write once more. At worst, the next start removes it.
        spawn_blocking(move || (0..3).any(|_| fs::remove_dir_all(&folder).is_ok()));
    }
}

pub fn upload_key(hash: &str) -> String {
    format!("upload {hash}")
}

impl BuildCache {
    /// Removes the scratch folders that an earlier daemon has left.
    pub async fn open(
        folder: PathBuf,
        settings: BuildSettings,
        store: Store,
        admission: Arc<Admission>,
        artifacts: Arc<Artifacts>,
    ) -> Result<Arc<Self>, Error> {
        let (kept, scratch) = (folder.join("cache"), folder.join("scratch"));
        let prepare = async {
            if tokio::fs::try_exists(&scratch).await? {
                tokio::fs::remove_dir_all(&scratch).await?;
            }
            tokio::fs::create_dir_all(&kept).await?;
            tokio::fs::create_dir(&scratch).await
        };
        prepare.await.with_context(|| format!("clearing {}", scratch.display()))?;
        let (adding, changed) = Default::default();
        Ok(Self { kept, scratch, adding, changed, settings, store, admission, artifacts }.into())
    }

    /// The folder of the cached files, each of which is named by its id.
    pub fn folder(&self) -> &Path {
        &self.kept
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        Ok(Scratch(tempfile::tempdir_in(&self.scratch).context("making a scratch folder")?.keep()))
    }

    /// Links the file that is cached under `key` into `scratch`.
    pub(crate) async fn get(
        &self,
        team: &TeamId,
        key: &str,
        scratch: &Scratch,
    ) -> Result<Option<CachedFile>> {
        let (Some(id), path) = (self.store.cached(team, key).await?, scratch.new_path()) else {
            return Ok(None);
        };
        let linked = tokio::fs::hard_link(self.kept.join(&id), &path).await;
        Ok(linked.is_ok().then_some(CachedFile { id, path }))
    }

    pub(crate) async fn put(&self, team: &TeamId, key: &str, path: &Path) -> Result<CachedFile> {
        let (id, file) = (uuid::Uuid::new_v4().to_string(), tokio::fs::File::open(path).await?);
        file.sync_all().await?;
        let _adding = self.adding.lock().await;
        tokio::fs::hard_link(path, self.kept.join(&id)).await?;
        tokio::fs::File::open(&self.kept).await?.sync_all().await?;
        self.store.cache(team, key, &id, file.metadata().await?.blocks() * 512).await?;
        Ok(CachedFile { id, path: path.into() })
    }

    pub async fn has_upload(&self, team: &TeamId, hash: &str) -> Result<bool, Error> {
        self.has(team, &upload_key(hash)).await
    }

    pub(crate) async fn has(&self, team: &TeamId, key: &str) -> Result<bool, Error> {
        let id = self.store.cached(team, key).await?;
        Ok(id.is_some_and(|id| self.kept.join(id).exists()))
    }

    /// Stores an upload as it comes. Only a guest or the converter ever reads it.
    pub async fn upload(
        &self,
        team: &TeamId,
        hash: &str,
        stated_bytes: u64,
        mut chunks: Chunks,
    ) -> Result<(), Error> {
        let most = self.settings.max_upload_mib;
        let check = |bytes: u64| match bytes > u64::from(most) << 20 {
            true => Err(Error::TooLarge(format!(
                "an upload may have at most {most} MiB (builds.max_upload_mib)"
            ))),
            false => Ok(()),
        };
        check(stated_bytes)?;
        self.admission.check_storage(team, stated_bytes)?;
        let mut claim = self.admission.claim_storage(team);
        let scratch = self.scratch()?;
        let (path, mut bytes) = (scratch.new_path(), 0);
        let file = tokio::fs::File::create(&path).await.context("storing the upload")?;
        let mut file = BufWriter::with_capacity(1 << 20, file);
        let broke_off = |error| Error::Invalid(format!("the upload broke off: {error:#}"));
        while let Some(chunk) = chunks.try_next().await.map_err(broke_off)? {
            bytes += chunk.len() as u64;
            check(bytes)?;
            claim.grow_to(bytes.next_multiple_of(CLAIM_BYTES))?;
            file.write_all(&chunk).await.context("storing the upload")?;
        }
        file.flush().await.context("storing the upload")?;
        self.put(team, &upload_key(hash), &path).await?;
        self.changed.notify_one();
        Ok(())
    }

    pub async fn empty(&self, team: &TeamId) -> Result<(), Error> {
        self.store.empty_cache(team).await?;
        Ok(self.trim().await?)
    }

    /// Keeps each team within `builds.cache_mib` and `builds.cache_days`. It never returns.
    pub async fn keep_trimming(self: Arc<Self>) {
        loop {
            if let Err(error) = self.trim().await {
                tracing::warn!("trimming the build cache: {error:#}");
            }
            let _ = tokio::time::timeout(TRIM_INTERVAL, self.changed.notified()).await;
        }
    }

    async fn trim(&self) -> Result<()> {
        let _adding = self.adding.lock().await;
        let since = now() - SignedDuration::from_hours(24 * i64::from(self.settings.cache_days));
        let kept = self.store.trim_cache(since, u64::from(self.settings.cache_mib) << 20).await?;
        self.store.trim_replaced_builds().await?;
        // Garbage collection removes those, and cached steps, which are snapshots.
        self.artifacts.released.notify_one();
        let mut entries = tokio::fs::read_dir(&self.kept).await?;
        while let Some(entry) = entries.next_entry().await? {
            if !kept.contains(&*entry.file_name().to_string_lossy()) {
                tokio::fs::remove_file(entry.path()).await?;
            }
        }
        Ok(())
    }
}
