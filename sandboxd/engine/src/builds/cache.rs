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
use sandboxd_oci::Chunks;
use sandboxd_store::{TeamId, now};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

use crate::{Engine, Error};

const TRIM_INTERVAL: Duration = Duration::from_secs(3600);
const DISK_CHECK_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub struct Files {
    kept: PathBuf,
    scratch: PathBuf,
    /// Held from a file's arrival until its row is there.
    adding: Mutex<()>,
    pub changed: Notify,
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

impl Files {
    pub fn open(folder: PathBuf) -> Result<Self> {
        let (kept, scratch) = (folder.join("cache"), folder.join("scratch"));
        let prepare = || {
            if scratch.exists() {
                fs::remove_dir_all(&scratch)?;
            }
            fs::create_dir_all(&kept).and_then(|()| fs::create_dir(&scratch))
        };
        prepare().with_context(|| format!("clearing {}", scratch.display()))?;
        Ok(Self { kept, scratch, adding: Mutex::default(), changed: Notify::new() })
    }

    pub fn scratch(&self) -> Result<Scratch> {
        Ok(Scratch(tempfile::tempdir_in(&self.scratch).context("making a scratch folder")?.keep()))
    }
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

impl Engine {
    pub(super) async fn cached_file(
        &self,
        team: &TeamId,
        key: &str,
        scratch: &Scratch,
    ) -> Result<Option<CachedFile>> {
        let (found, path) = (self.store.cached(team, key).await?, scratch.new_path());
        Ok(found
            .filter(|id| fs::hard_link(self.builds.files.kept.join(id), &path).is_ok())
            .map(|id| CachedFile { id, path }))
    }

    pub(super) async fn cache_file(
        &self,
        team: &TeamId,
        key: &str,
        path: &Path,
    ) -> Result<CachedFile> {
        let (files, id) = (&self.builds.files, uuid::Uuid::new_v4().to_string());
        let file = tokio::fs::File::open(path).await?;
        file.sync_all().await?;
        let _adding = files.adding.lock().await;
        fs::hard_link(path, files.kept.join(&id))?;
        tokio::fs::File::open(&files.kept).await?.sync_all().await?;
        self.store.cache(team, key, &id, file.metadata().await?.blocks() * 512).await?;
        Ok(CachedFile { id, path: path.into() })
    }

    pub async fn has_upload(&self, team: &TeamId, hash: &str) -> Result<bool> {
        Ok(self
            .store
            .cached(team, &upload_key(hash))
            .await?
            .is_some_and(|id| self.builds.files.kept.join(id).exists()))
    }

    /// It is stored as it comes. Only a guest or the confined unpacker ever reads it.
    pub async fn upload(
        &self,
        team: &TeamId,
        hash: &str,
        stated_bytes: u64,
        mut chunks: Chunks,
    ) -> Result<(), Error> {
        let most = self.settings.builds.max_upload_mib;
        let check = |bytes: u64| match bytes > u64::from(most) << 20 {
            true => Err(Error::TooLarge(format!(
                "an upload may have at most {most} MiB (builds.max_upload_mib)"
            ))),
            false => Ok(()),
        };
        check(stated_bytes)?;
        let scratch = self.builds.files.scratch()?;
        let (path, mut bytes, mut checked) = (scratch.new_path(), 0, 0);
        let mut file = BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::create(&path).await.context("storing the upload")?,
        );
        while let Some(chunk) = chunks
            .try_next()
            .await
            .map_err(|error| Error::Invalid(format!("the upload broke off: {error:#}")))?
        {
            bytes += chunk.len() as u64;
            check(bytes)?;
            if bytes > checked {
                self.admission.check_disk()?;
                checked += DISK_CHECK_BYTES;
            }
            file.write_all(&chunk).await.context("storing the upload")?;
        }
        file.flush().await.context("storing the upload")?;
        self.cache_file(team, &upload_key(hash), &path).await?;
        self.builds.files.changed.notify_one();
        Ok(())
    }

    pub async fn empty_cache(&self, team: &TeamId) -> Result<()> {
        self.store.empty_cache(team).await?;
        self.trim_cache().await
    }

    pub(crate) async fn keep_trimming_cache(self: Arc<Self>) {
        loop {
            if let Err(error) = self.trim_cache().await {
                tracing::warn!("trimming the build cache: {error:#}");
            }
            let _ = tokio::time::timeout(TRIM_INTERVAL, self.builds.files.changed.notified()).await;
        }
    }

    async fn trim_cache(&self) -> Result<()> {
        let (files, settings) = (&self.builds.files, &self.settings.builds);
        let _adding = files.adding.lock().await;
        let since = now() - SignedDuration::from_hours(24 * i64::from(settings.cache_days));
        let kept = self.store.trim_cache(since, u64::from(settings.cache_mib) << 20).await?;
        self.snapshot_stores.released.notify_one();
        let mut entries = tokio::fs::read_dir(&files.kept).await?;
        while let Some(entry) = entries.next_entry().await? {
            if !kept.contains(&*entry.file_name().to_string_lossy()) {
                tokio::fs::remove_file(entry.path()).await?;
            }
        }
        Ok(())
    }
}
