//! What `cp` and `volume cp` share.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use reqwest::{Body, Response};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

pub const CHUNK_BYTES: usize = 1 << 20;

/// Splits `NAME:PATH`. A local path with a colon starts with `/` or `.`.
pub fn remote(place: &str) -> Option<(&str, &str)> {
    let (name, path) = place.split_once(':').filter(|(name, _)| !name.contains(['/', '.']))?;
    Some((name, if path.is_empty() { "." } else { path }))
}

/// What a copy of `source` is called inside a folder.
pub fn name_within(source: &str) -> &Path {
    let name = Path::new(source).file_name().filter(|_| !source.ends_with("/."));
    Path::new(name.unwrap_or_default())
}

pub fn body(source: impl AsyncRead + Send + 'static) -> Body {
    Body::wrap_stream(ReaderStream::with_capacity(source, CHUNK_BYTES))
}

pub async fn save(download: Response, mut to: impl Write) -> Result<()> {
    let mut chunks = download.bytes_stream();
    while let Some(chunk) = chunks.try_next().await.context("downloading")? {
        to.write_all(&chunk)?;
    }
    Ok(to.flush()?)
}

/// Replaces `target` whole. If the user has named it, it may also be such as `/dev/null`.
pub async fn save_as(download: Response, target: &Path, is_named: bool, mode: u32) -> Result<()> {
    let write = async {
        if is_named && fs::metadata(target).is_ok_and(|it| !it.is_file()) {
            return save(download, fs::File::create(target)?).await;
        }
        let folder = std::path::absolute(target)?.with_file_name("");
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        save(download, &mut file).await?;
        file.as_file().set_permissions(Permissions::from_mode(mode & 0o755 | 0o600))?;
        Ok(file.persist(target).map(drop)?)
    };
    write.await.with_context(|| format!("writing {}", target.display()))
}
