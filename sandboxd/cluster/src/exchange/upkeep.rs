//! Uploads artifacts to the bucket, and removes the files that no artifact has any more from the
//! file store, the shared pool and the bucket.

use std::future::ready;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_store::FileRecord;
use tokio::task::spawn_blocking;

use super::ArtifactExchange;
use crate::bucket::Bucket;
use crate::chunk::{Blocks, Index, Piece};
use crate::file_store::FileStore;

const CHUNKS_AT_ONCE: usize = 4;
const REMOVALS_AT_ONCE: usize = 16;
const FULL_TRIM_INTERVAL: Duration = Duration::from_secs(3600);
/// A temporary file in the shared pool is another node's, until it is so old.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl ArtifactExchange {
    /// Uploads a described artifact that this node has whole. It is durable afterwards, unless its
    /// template is not.
    pub async fn upload(&self, id: &str) -> Result<()> {
        for file in self.store.files(id).await?.iter().filter(|file| !file.is_stored) {
            let uploaded = self.upload_file(file).await;
            // Chunks may have arrived after a collection had emptied their folder.
            if !self.store.has_file(file).await? {
                self.needs_sweep.store(true, Relaxed);
            }
            uploaded.with_context(|| format!("uploading {}", file.path))?;
            self.store.note_stored(file).await?;
        }
        Ok(self.store.note_durable(id).await?)
    }

    /// Even after a failure, it waits for the chunks that are on their way.
    async fn upload_file(&self, file: &FileRecord) -> Result<()> {
        let chunks: Vec<_> = Index::decode(&file.id, &file.chunks)?.chunks().collect();
        let upload = async |(number, digest)| {
            let (file_store, id) = (self.file_store.clone(), file.id.clone());
            let pack = move || {
                let piece = file_store.cut(&id, number, Blocks::MAX)?;
                // Nothing is called durable that could not be read back.
                Piece::check(&piece, &digest, Blocks::MAX).context("it is damaged on this node")?;
                Bucket::pack(&piece)
            };
            let object = spawn_blocking(pack).await??;
            let bytes = object.len() as u64;
            self.bucket.put(&file.folder, &digest, object, self.store.is_encrypting()).await?;
            self.uploaded_bytes.fetch_add(bytes, Relaxed);
            anyhow::Ok(())
        };
        let failure = OnceLock::new();
        stream::iter(chunks)
            .take_while(|_| ready(failure.get().is_none()))
            .for_each_concurrent(CHUNKS_AT_ONCE, async |chunk| {
                if let Err(error) = upload(chunk).await {
                    let _ = failure.set(error);
                }
            })
            .await;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Stops being a replica of an artifact.
    pub async fn release(&self, id: &str) -> Result<()> {
        let files = self.store.files(id).await?;
        let removed = self.store.remove_replica(id).await;
        self.rdma.iter().for_each(|exports| exports.revoke(id));
        removed?;
        self.released_files.lock().extend(files.into_iter().map(|file| file.id));
        self.device.iter().for_each(|device| device.note_change());
        Ok(())
    }

    /// Removes the files that have been released. Now and then it looks at all the others too.
    pub async fn trim_file_store(&self) -> Result<()> {
        let Ok(_alone) = self.arrivals.try_write() else {
            return Ok(());
        };
        let (file_store, released) = (self.file_store.clone(), self.released_files.lock().clone());
        let is_full = self.trimmed_at.lock().is_none_or(|at| at.elapsed() > FULL_TRIM_INTERVAL);
        let (listed, kept) = if is_full {
            (spawn_blocking(move || file_store.list()).await??, self.store.held_files().await?)
        } else if released.is_empty() {
            return Ok(());
        } else {
            let ids = Vec::from_iter(released.iter().cloned());
            (file_store.entries_of(&ids), self.store.held_here(&ids).await?)
        };
        self.known.lock().retain(|_, id| kept.contains(id) || !is_full && !released.contains(id));
        spawn_blocking(move || FileStore::trim(listed, &kept)).await??;
        self.released_files.lock().retain(|id| !released.contains(id));
        if is_full {
            *self.trimmed_at.lock() = Some(Instant::now());
        }
        Ok(())
    }

    pub async fn trim_shared_pool(&self) -> Result<()> {
        let Some(shared) = self.shared.clone() else {
            return Ok(());
        };
        let list = move || {
            let mut listed = shared.list()?;
            listed.retain(|(id, path)| {
                let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
                !id.is_empty() || age().is_some_and(|age| age > ABANDONED_AFTER)
            });
            std::io::Result::Ok(listed)
        };
        let listed = spawn_blocking(list).await??;
        let ids: Vec<_> = listed.iter().map(|(id, _)| id.as_str()).collect();
        let kept = self.store.held_among(&ids).await?;
        Ok(spawn_blocking(move || FileStore::trim(listed, &kept)).await??)
    }

    /// Removes deleted artifacts from the bucket. Any number of nodes may do this at once.
    pub async fn collect(&self) -> Result<()> {
        self.store.collect_artifacts(&mut *self.cursor.lock().await).await?;
        let collect = async {
            loop {
                let (folders, has_more) = self.store.collect_files(self.keep_deleted).await?;
                let removals = stream::iter(folders).map(async |it| self.bucket.remove(&it).await);
                removals.buffer_unordered(REMOVALS_AT_ONCE).try_collect::<()>().await?;
                if !has_more {
                    return anyhow::Ok(());
                }
            }
        };
        collect.await.inspect_err(|_| self.needs_sweep.store(true, Relaxed))
    }

    /// A backup of the database from before the upgrade has no data key, so the plain objects stay
    /// for as long as a backup is good. Any number of nodes may do this at once.
    pub async fn encrypt_earlier_objects(&self) -> Result<()> {
        if self.store.has_encrypted_for(self.keep_deleted).await?
            && let count @ 1.. = self.bucket.encrypt_plain_objects().await?
        {
            tracing::info!(count, "encrypted the bucket's earlier objects");
            // A folder may have been removed meanwhile.
            self.needs_sweep.store(true, Relaxed);
        }
        Ok(())
    }

    /// Sweeps if this node has found a need for that, or if the last sweep was an `interval` ago.
    pub async fn sweep_if_due(&self, interval: Option<Duration>) -> Result<()> {
        let swept_at = *self.swept_at.lock();
        let is_late = interval.is_some_and(|it| swept_at.is_none_or(|at| at.elapsed() > it));
        if self.needs_sweep.swap(false, Relaxed) || is_late {
            self.sweep().await.inspect_err(|_| self.needs_sweep.store(true, Relaxed))?;
            *self.swept_at.lock() = Some(Instant::now());
        }
        Ok(())
    }

    /// Removes the objects that have outlived their row. A row comes before its objects, so the
    /// bucket is listed first.
    async fn sweep(&self) -> Result<()> {
        let listed = self.bucket.folders().await?;
        let named = self.store.bucket_folders().await?;
        for folder in listed.iter().filter(|folder| !named.contains(*folder)) {
            self.bucket.remove(folder).await?;
        }
        Ok(())
    }
}
