//! The S3 bucket. An object is one chunk: `<cluster>/v1/<the file's folder>/<the chunk's digest>`,
//! a zstd frame of a piece with all its blocks.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use blake3::Hash;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};

use crate::chunk::MAX_PIECE_BYTES;
use crate::settings::S3Settings;

/// In an error's chain, this says that other uploads would fail too.
#[derive(Debug, thiserror::Error)]
#[error("the bucket takes no uploads")]
pub struct BucketDown;

#[derive(Clone, Debug)]
pub struct Bucket {
    s3: AmazonS3,
    root: Path,
}

/// Tries to list the bucket, and changes nothing.
pub async fn probe_bucket(settings: &S3Settings) -> Result<()> {
    Bucket::new(settings, "probe")?.folders().await.map(drop)
}

impl Bucket {
    /// What the settings leave out comes from AWS's variables, or the instance's role.
    pub fn new(settings: &S3Settings, cluster_id: &str) -> Result<Self> {
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: Duration::from_secs(5),
            ..RetryConfig::default()
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_retry(retry)
            .with_allow_http(true)
            .with_config(Key::Client(ClientConfigKey::ConnectTimeout), "3s");
        for (key, value) in [
            (Key::Bucket, &settings.bucket),
            (Key::Endpoint, &settings.endpoint),
            (Key::Region, &settings.region),
            (Key::AccessKeyId, &settings.access_key_id),
            (Key::SecretAccessKey, &settings.secret_access_key),
        ] {
            if let Some(value) = value {
                builder = builder.with_config(key, value);
            }
        }
        let s3 = builder.build().context("reading the settings below [s3]")?;
        Ok(Self { s3, root: Path::from_iter([cluster_id, "v1"]) })
    }

    /// Fails if the bucket refuses us. One that doesn't answer is no failure.
    pub async fn check(&self) -> Result<()> {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        match self.s3.put(&self.root.clone().join("in-use"), Vec::new().into()).await {
            Err(error @ (NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. })) => {
                bail!("{error}")
            }
            Err(error) => tracing::warn!("the bucket is not available: {error}"),
            Ok(_) => {}
        }
        Ok(())
    }

    fn key(&self, folder: &str, chunk: &Hash) -> Path {
        self.root.clone().join(folder).join(chunk.to_string())
    }

    pub fn pack(piece: &[u8]) -> Result<Vec<u8>> {
        Ok(zstd::bulk::compress(piece, 1)?)
    }

    pub fn unpack(object: &[u8]) -> Result<Vec<u8>> {
        Ok(zstd::bulk::decompress(object, MAX_PIECE_BYTES)?)
    }

    pub async fn put(&self, folder: &str, chunk: &Hash, object: Vec<u8>) -> Result<()> {
        self.s3.put(&self.key(folder, chunk), object.into()).await.map(drop).context(BucketDown)
    }

    pub async fn get(&self, folder: &str, chunk: &Hash) -> Result<bytes::Bytes> {
        Ok(self.s3.get(&self.key(folder, chunk)).await?.bytes().await?)
    }

    pub async fn folders(&self) -> Result<Vec<String>> {
        let listed = self.s3.list_with_delimiter(Some(&self.root)).await?.common_prefixes;
        Ok(listed.iter().filter_map(Path::filename).map(Into::into).collect())
    }

    pub async fn remove(&self, folder: &str) -> Result<()> {
        let objects = self.s3.list(Some(&self.root.clone().join(folder)));
        let removed = self.s3.delete_stream(objects.map_ok(|object| object.location).boxed());
        Ok(removed.try_for_each(async |_| Ok(())).await?)
    }
}
