//! Where pages come from. Nothing that a source returns is trusted: the pager checks it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use axum::body::Body;
use blake3::Hash;
use bytes::Bytes;
use hyper::Request;
use tokio::task::spawn_blocking;

use crate::bucket::Bucket;
use crate::chunk::Blocks;
use crate::file_store::FileStore;
use crate::peers::Peers;

const PEER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    pub file: &'a str,
    /// The file's folder in the bucket.
    pub folder: &'a str,
    pub chunk: u64,
    pub digest: &'a Hash,
    pub blocks: Blocks,
}

#[async_trait]
pub trait Source: std::fmt::Debug + Send + Sync {
    /// The value of the metrics' label `source`.
    fn kind(&self) -> &'static str;

    /// Returns a piece that has at least the wanted blocks.
    async fn fetch(&self, wanted: Wanted<'_>) -> Result<Bytes>;
}

#[derive(Debug)]
pub struct Node {
    pub peers: Peers,
    pub address: String,
}

#[async_trait]
impl Source for Node {
    fn kind(&self) -> &'static str {
        "node"
    }

    async fn fetch(&self, Wanted { file, chunk, blocks, .. }: Wanted<'_>) -> Result<Bytes> {
        let request = Request::get(format!("/peer/v1/files/{file}/{chunk}/{blocks}"));
        self.peers.ask(&self.address, request.body(Body::empty())?, PEER_TIMEOUT).await
    }
}

/// The bucket's latency is so high that a whole chunk costs little more than a block.
#[async_trait]
impl Source for Bucket {
    fn kind(&self) -> &'static str {
        "bucket"
    }

    async fn fetch(&self, wanted: Wanted<'_>) -> Result<Bytes> {
        let object = self.get(wanted.folder, wanted.digest).await?;
        // A frame that is damaged is a bad piece like any other.
        Ok(Self::unpack(&object).unwrap_or_default().into())
    }
}

/// The folder below which the shared device's files are mounted.
#[derive(Debug)]
pub struct Mounts(pub PathBuf);

#[async_trait]
impl Source for Mounts {
    fn kind(&self) -> &'static str {
        "shared_device"
    }

    async fn fetch(&self, wanted: Wanted<'_>) -> Result<Bytes> {
        FileStore(self.0.join(wanted.file)).fetch(wanted).await
    }
}

#[async_trait]
impl Source for FileStore {
    fn kind(&self) -> &'static str {
        "shared_pool"
    }

    async fn fetch(&self, Wanted { file, chunk, blocks, .. }: Wanted<'_>) -> Result<Bytes> {
        let (file_store, file) = (self.clone(), file.to_owned());
        Ok(spawn_blocking(move || file_store.cut(&file, chunk, blocks)).await??.into())
    }
}
