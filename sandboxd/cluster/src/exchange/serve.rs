//! Serves this node's files to other nodes, over TCP and by RDMA.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandboxd_rdma::Endpoint;
use tokio::task::spawn_blocking;

use super::ArtifactExchange;
use crate::file_store::PART;
use crate::pager::Request;
use crate::rdma::Grant;

/// Past this, the node that asks had better turn to another source.
const RELAY_TIMEOUT: Duration = Duration::from_secs(3);

impl ArtifactExchange {
    /// Reads some blocks of a chunk. If this node is still fetching the file, it fetches those first.
    pub async fn piece(&self, file: String, chunk: u64, blocks: u64) -> Result<Vec<u8>> {
        let cut = async |suffix| {
            let (file_store, file) = (self.file_store.clone(), file.clone());
            spawn_blocking(move || file_store.cut_from(&file, suffix, chunk, blocks)).await?
        };
        if let Ok(piece) = cut("").await {
            return Ok(piece);
        }
        let request = Request::FetchBlocks { file: file.clone(), chunk, blocks };
        tokio::time::timeout(RELAY_TIMEOUT, self.pager.call(&request)).await??;
        match cut(PART).await {
            Ok(piece) => Ok(piece),
            // It may have become whole just now.
            Err(_) => cut("").await,
        }
    }

    pub async fn grant_rdma(&self, artifact: &str, reader: Endpoint) -> Result<Grant> {
        let exports = self.rdma.clone().context("this node has no RDMA")?;
        let is_here = async || {
            let own = self.store.own_replicas(&[artifact.into()]).await?;
            ensure!(own.iter().any(|it| it.is_whole), "this node lacks {artifact}");
            Ok(())
        };
        is_here().await?;
        let (files, file_store) = (self.store.files(artifact).await?, self.file_store.clone());
        let (own, id) = (exports.clone(), artifact.to_owned());
        let grant = spawn_blocking(move || own.grant(&id, &files, &file_store, &reader)).await??;
        // Its revocation may have come meanwhile.
        is_here().await.inspect_err(|_| exports.revoke(artifact)).map(|()| grant)
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.rdma.as_ref().map_or(0, |exports| exports.pinned_bytes())
    }
}
