//! Fetches Cloud Hypervisor's official build into the cache.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guest_image::Cache;
use reqwest::Url;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::NAME;

const URL: &str = "https://github.com/cloud-hypervisor/cloud-hypervisor/releases/download/v53.0/\
                   cloud-hypervisor-static";
const SHA256: &str = "448af3d4e59b22c2987f7df94c213ad40fb53a10d437e42b5ee6c4fce7c29ecc";
/// The official build is 7 MB.
const MAX_BYTES: usize = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Where Cloud Hypervisor comes from if none is on PATH.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Download {
    /// An empty URL disables the download.
    pub url: String,
    pub sha256: String,
}

impl Default for Download {
    fn default() -> Self {
        Self { url: URL.into(), sha256: SHA256.into() }
    }
}

impl Download {
    pub fn check(&self) -> Result<()> {
        let is_web = |url: Url| ["http", "https"].contains(&url.scheme());
        ensure!(
            self.url.is_empty() || self.url.parse().is_ok_and(is_web),
            "cloud_hypervisor.url must begin with http:// or https://; a local file goes on PATH"
        );
        ensure!(
            self.sha256.len() == 64 && self.sha256.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "cloud_hypervisor.sha256 must have 64 hex digits, as `sha256sum` prints them"
        );
        Ok(())
    }

    fn cache_key(&self) -> String {
        format!("{NAME}-release-{}", self.sha256.to_ascii_lowercase())
    }

    pub(crate) fn cached(&self, cache: &Cache) -> Option<PathBuf> {
        Some(cache.path(&self.cache_key()).join(NAME)).filter(|path| path.exists())
    }

    /// Returns the program's path, and downloads it first if it is not cached. This starts its own
    /// Tokio runtime, so it must not be called from async code.
    pub(crate) fn get(&self, cache: &Cache) -> Result<PathBuf> {
        let fetch = |entry: &Path, _: &Path| {
            ensure!(!self.url.is_empty(), "cloud_hypervisor.url is empty");
            let (url, mut shown): (Url, Url) = (self.url.parse()?, self.url.parse()?);
            // A mirror's URL may hold a secret.
            let _ = shown.set_password(None);
            shown.set_query(None);
            tracing::info!("fetching Cloud Hypervisor from {shown} (once; it is cached)");
            let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let bytes =
                tokio.block_on(self.read(url)).with_context(|| format!("fetching {shown}"))?;
            fs::write(entry.join(NAME), bytes)?;
            Ok(fs::set_permissions(entry.join(NAME), Permissions::from_mode(0o555))?)
        };
        Ok(cache.entry(&self.cache_key(), fetch)?.join(NAME))
    }

    /// Downloads the program and verifies its checksum. The client follows redirects and honours
    /// the proxy environment variables.
    async fn read(&self, url: Url) -> Result<Vec<u8>> {
        let client = reqwest::Client::builder()
            .user_agent("sandboxd")
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .build()?;
        let reply = client.get(url).send().await.and_then(reqwest::Response::error_for_status);
        let (mut reply, mut bytes) = (reply.map_err(reqwest::Error::without_url)?, Vec::new());
        while let Some(chunk) = reply.chunk().await.map_err(reqwest::Error::without_url)? {
            bytes.extend(chunk);
            ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
        }
        let found = data_encoding::HEXLOWER.encode(&Sha256::digest(&bytes));
        ensure!(
            found.eq_ignore_ascii_case(&self.sha256),
            "its SHA-256 is {found}, and cloud_hypervisor.sha256 is {}",
            self.sha256
        );
        Ok(bytes)
    }
}
