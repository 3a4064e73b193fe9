//! The S3 bucket. An object is one chunk: a zstd frame of a piece with all its blocks, encrypted.
//! It lies at `<cluster>/v2/<the file's folder>/<a keyed hash of the chunk's digest>`.
//!
//! The first release stored the plain frame at `<cluster>/v1/<folder>/<digest>`, and a cluster goes
//! on doing so while it has a node of that release. Afterwards, those objects are moved.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use blake3::Hash;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};

use sandboxd_store::{Cipher, KeyBytes};

use crate::chunk::MAX_PIECE_BYTES;
use crate::settings::S3Settings;

const MOVES_AT_ONCE: usize = 4;

/// In an error's chain, this says that other uploads would fail too.
#[derive(Debug, thiserror::Error)]
#[error("the bucket takes no uploads")]
pub struct BucketDown;

#[derive(Clone, Debug)]
pub struct Bucket {
    s3: AmazonS3,
    root: Path,
    plain_root: Path,
    cipher: Arc<Cipher>,
    /// A digest would let a reader of the bucket confirm a guess at a chunk.
    name_key: NameKey,
}

#[derive(Clone)]
struct NameKey(KeyBytes);

impl std::fmt::Debug for NameKey {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("NameKey")
    }
}

/// Tries to list the bucket, and changes nothing.
pub async fn probe_bucket(settings: &S3Settings) -> Result<()> {
    Bucket::new(settings, "probe", &KeyBytes::default())?.folders().await.map(drop)
}

impl Bucket {
    /// What the settings leave out comes from AWS's variables, or the instance's role.
    pub fn new(settings: &S3Settings, cluster_id: &str, key: &KeyBytes) -> Result<Self> {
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
        let [plain_root, root] = ["v1", "v2"].map(|it| Path::from_iter([cluster_id, it]));
        let name_key = NameKey(blake3::derive_key("sandboxd names of the bucket's objects", key));
        Ok(Self { s3, root, plain_root, cipher: Cipher::new(key).into(), name_key })
    }

    /// Fails if the bucket refuses us. One that doesn't answer is no failure.
    pub async fn check(&self) -> Result<()> {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        match self.s3.put(&self.root.clone().join("in-use"), Vec::new().into()).await {
            Err(error @ (NotFound { .. } | PermissionDenied { .. } | Unauthenticated { .. })) => {
                bail!("{error}")
            }
            Err(error) if is_misdirected(&error) => {
                bail!("s3.region or s3.endpoint is wrong: {error}")
            }
            Err(error) => tracing::warn!("the bucket is not available: {error}"),
            Ok(_) => {}
        }
        Ok(())
    }

    fn path(&self, folder: &str, chunk: &Hash) -> Path {
        let name = blake3::keyed_hash(&self.name_key.0, chunk.as_bytes());
        self.root.clone().join(folder).join(name.to_string())
    }

    fn plain_path(&self, folder: &str, chunk: &Hash) -> Path {
        self.plain_root.clone().join(folder).join(chunk.to_string())
    }

    pub fn pack(piece: &[u8]) -> Result<Vec<u8>> {
        Ok(zstd::bulk::compress(piece, 1)?)
    }

    pub fn unpack(object: &[u8]) -> Result<Vec<u8>> {
        Ok(zstd::bulk::decompress(object, MAX_PIECE_BYTES)?)
    }

    pub async fn put(
        &self,
        folder: &str,
        chunk: &Hash,
        frame: Vec<u8>,
        encrypt: bool,
    ) -> Result<()> {
        let (path, object) = match encrypt {
            true => (self.path(folder, chunk), self.cipher.encrypt(frame)),
            false => (self.plain_path(folder, chunk), frame),
        };
        self.s3.put(&path, object.into()).await.map(drop).context(BucketDown)
    }

    /// Returns a chunk's frame, which is empty if its object is damaged.
    pub async fn get(&self, folder: &str, chunk: &Hash) -> Result<Vec<u8>> {
        let read = async |path: &Path| self.s3.get(path).await?.bytes().await;
        let is_missing =
            |it: &Result<_, _>| matches!(it, Err(object_store::Error::NotFound { .. }));
        let path = self.path(folder, chunk);
        let mut object = read(&path).await;
        if is_missing(&object) {
            match read(&self.plain_path(folder, chunk)).await {
                // It may have been moved just now.
                plain if is_missing(&plain) => object = read(&path).await,
                plain => return Ok(plain?.into()),
            }
        }
        Ok(self.cipher.decrypt(&object?).unwrap_or_default())
    }

    /// Returns how many objects it has moved.
    pub async fn encrypt_plain_objects(&self) -> Result<usize> {
        let encrypt = async |path: Path| {
            let parts: Vec<_> = path.parts().skip(2).collect();
            let [folder, name] = &parts[..] else { return Ok(0) };
            let Ok(chunk) = name.as_ref().parse() else { return Ok(0) };
            let frame = match self.s3.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(0),
                found => found?.bytes().await?,
            };
            self.put(folder.as_ref(), &chunk, frame.into(), true).await?;
            self.s3.delete(&path).await?;
            anyhow::Ok(1)
        };
        let objects = self.s3.list(Some(&self.plain_root)).err_into();
        let moved =
            objects.map_ok(|object| encrypt(object.location)).try_buffer_unordered(MOVES_AT_ONCE);
        moved.try_fold(0, async |sum, count| Ok(sum + count)).await
    }

    pub async fn folders(&self) -> Result<Vec<String>> {
        let mut folders = Vec::new();
        for root in [&self.plain_root, &self.root] {
            let listed = self.s3.list_with_delimiter(Some(root)).await?.common_prefixes;
            folders.extend(listed.iter().filter_map(Path::filename).map(Into::into));
        }
        Ok(folders)
    }

    pub async fn remove(&self, folder: &str) -> Result<()> {
        for root in [&self.plain_root, &self.root] {
            let objects = self.s3.list(Some(&root.clone().join(folder)));
            let removed = self.s3.delete_stream(objects.map_ok(|object| object.location).boxed());
            removed.try_for_each(async |_| Ok(())).await?;
        }
        Ok(())
    }
}

/// S3 answers a request for another region with one of these codes, or with a redirect that leads
/// nowhere. The library keeps those only as text.
fn is_misdirected(error: &object_store::Error) -> bool {
    let text = error.to_string();
    ["AuthorizationHeaderMalformed", "IllegalLocationConstraint", "InvalidRegion", "edirect"]
        .iter()
        .any(|sign| text.contains(sign))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    async fn check_against(status: &'static str, code: &'static str) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let settings = S3Settings {
            bucket: Some("bucket".into()),
            endpoint: Some(format!("http://{}", listener.local_addr()?)),
            region: None,
            access_key_id: Some("id".into()),
            secret_access_key: Some("secret".into()),
        };
        tokio::spawn(async move {
            let body = format!("<Error><Code>{code}</Code></Error>");
            let head = format!("Connection: close\r\nContent-Length: {}", body.len());
            let reply = format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}");
            while let Ok((mut client, _)) = listener.accept().await {
                assert_ne!(client.read(&mut [0; 4096]).await.unwrap(), 0);
                client.write_all(reply.as_bytes()).await.unwrap();
            }
        });
        Bucket::new(&settings, "cluster", &KeyBytes::default())?.check().await
    }

    /// The statuses and codes are from S3's list of error responses.
    #[tokio::test]
    async fn a_wrong_region_is_a_failure_and_an_outage_is_not() {
        for (status, code) in [
            ("301 Moved Permanently", "PermanentRedirect"),
            ("400 Bad Request", "AuthorizationHeaderMalformed"),
            ("400 Bad Request", "IllegalLocationConstraintException"),
        ] {
            let error = check_against(status, code).await.unwrap_err().to_string();
            assert!(error.starts_with("s3.region or s3.endpoint is wrong"), "{error}");
        }
        check_against("503 Slow Down", "SlowDown").await.unwrap();
    }
}
