//! Copies of a sandbox's files, for a page to read.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use sandboxd_jail::browser;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

use super::sandbox::{Sandbox, User};
use crate::settings::mib;

const MAX_FILES: usize = 1000;

/// A page may read its file at any time, so a copy stays until newer ones need its room.
#[derive(Default)]
pub struct Uploads(Mutex<VecDeque<Copy>>);

struct Copy {
    _folder: TempDir,
    bytes: usize,
}

impl Uploads {
    /// Returns the copies' paths.
    pub async fn stage(
        &self,
        sandbox: &Sandbox,
        paths: &[String],
        max_mib: u32,
    ) -> Result<Vec<PathBuf>> {
        ensure!(paths.len() <= MAX_FILES, "An upload may have at most {MAX_FILES} files");
        let (mut copies, mut staged) = (self.0.lock().await, Vec::new());
        for path in paths {
            let stage = async {
                let mut body =
                    sandbox.open(path, User::Default).await?.context("there is no such file")?;
                // The name is a secret, which tempfile's own generator is not made for.
                let secret = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
                let folder = tempfile::Builder::new().prefix(&secret).tempdir_in(browser::FILES)?;
                let copy =
                    folder.path().join(Path::new(path).file_name().context("it has no name")?);
                let (mut file, mut bytes) = (tokio::fs::File::create(&copy).await?, 0);
                while let Some(frame) = body.frame().await {
                    let chunk = frame?.into_data().unwrap_or_default();
                    bytes += chunk.len();
                    while bytes + copies.iter().map(|copy| copy.bytes).sum::<usize>() > mib(max_mib)
                    {
                        ensure!(
                            copies.len() > staged.len(),
                            "the upload is over {max_mib} MiB (browser.max_transfer_mib)"
                        );
                        copies.pop_front();
                    }
                    file.write_all(&chunk).await?;
                }
                file.flush().await?;
                if copies.len() == MAX_FILES {
                    copies.pop_front();
                }
                copies.push_back(Copy { _folder: folder, bytes });
                anyhow::Ok(copy)
            };
            let copy =
                stage.await.with_context(|| format!("Uploading {path:.200} from the sandbox"))?;
            staged.push(copy);
        }
        Ok(staged)
    }
}
