//! Manifests and layers arrive as streams of bytes, whether from a registry or from a file.

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;

/// The distribution protocol's recommended size limit for a manifest.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;

pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// Reads a whole document, such as a manifest, into memory. Fails if it is too large.
pub(crate) async fn read_small(mut chunks: Chunks) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.try_next().await? {
        bytes.extend_from_slice(&chunk);
        ensure!(
            bytes.len() <= MAX_DOCUMENT_BYTES,
            "a document of it is over {} MiB",
            MAX_DOCUMENT_BYTES >> 20
        );
    }
    Ok(bytes)
}
