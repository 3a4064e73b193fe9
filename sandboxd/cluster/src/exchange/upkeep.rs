//! Uploads artifacts to the bucket, and removes the files that no artifact has any more from the
//! file store, the shared pool and the bucket.

use std::future::ready;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use sandboxd_store::FileRecord;
use tokio::task::spawn_blocking;

use super::ArtifactExchange;
use crate::bucket::Bucket;
use crate::chunk::{Blocks, Index, Piece};
use crate::file_store::FileStore;

const CHUNKS_AT_ONCE: usize = 4;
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
                self.needs_sweep.notify_one();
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

    pub async fn trim_file_store(&self) -> Result<()> {
        let Ok(_alone) = self.arrivals.try_write() else {
            return Ok(());
        };
        let file_store = self.file_store.clone();
        let listed = spawn_blocking(move || file_store.list()).await??;
        let kept = self.store.held_files().await?;
        self.forget_all_but(&kept);
        spawn_blocking(move || FileStore::trim(listed, &kept)).await??;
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
        let collect = async {
            for folder in self.store.collect_artifacts(self.keep_deleted).await? {
                self.bucket.remove(&folder).await?;
            }
            anyhow::Ok(())
        };
        collect.await.inspect_err(|_| self.needs_sweep.notify_one())
    }

    /// A backup of the database from before the upgrade has no data key, so the plain objects stay
    /// for as long as a backup is good. Any number of nodes may do this at once.
    pub async fn encrypt_earlier_objects(&self) -> Result<()> {
        if self.store.has_encrypted_for(self.keep_deleted).await?
            && let count @ 1.. = self.bucket.encrypt_plain_objects().await?
        {
            tracing::info!(count, "encrypted the bucket's earlier objects");
            // A folder may have been removed meanwhile.
            self.needs_sweep.notify_one();
        }
        Ok(())
    }

    /// Removes the objects that have outlived their row. A row comes before its objects, so the
    /// bucket is listed first.
    pub async fn sweep(&self) -> Result<()> {
        let listed = self.bucket.folders().await?;
        let named = self.store.bucket_folders().await?;
        for folder in listed.iter().filter(|folder| !named.contains(*folder)) {
            self.bucket.remove(folder).await?;
        }
        Ok(())
    }
}
