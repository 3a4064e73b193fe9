//! The operator's encryption key, which opens the database's secrets and the bucket.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXLOWER_PERMISSIVE;
use sandboxd_store::{KeyBytes, Store, random_hex};
use tokio::time::sleep;

use crate::config::Config;
use crate::data_dir::DataDir;

/// A single node makes this in its data folder, unless the config names a file.
pub const OWN_FILE: &str = "encryption-key";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// By then, every request that began while this node wrote plain text has ended.
const LAST_PASS_DELAY: Duration = Duration::from_secs(60);

/// The keys that may open the database. The first is the one that it should be encrypted with.
pub struct Keys {
    keys: Vec<KeyBytes>,
    files: Vec<PathBuf>,
}

impl Keys {
    /// A cluster needs this before its database is migrated, which its older nodes can't undo.
    pub fn read(data: &DataDir, config: &Config, is_for_cluster: bool) -> Result<Self> {
        ensure!(
            !is_for_cluster || config.encryption_key_file.is_some(),
            "a cluster needs encryption_key_file; make one with `openssl rand -hex 32`, and give \
             every node a copy that only root can read"
        );
        let own = Some(data.path(OWN_FILE)).filter(|it| it.exists());
        let files: Vec<_> = config.encryption_key_file.clone().into_iter().chain(own).collect();
        let read = |path: &PathBuf| {
            read_file(path)
                .with_context(|| format!("reading the encryption key {}", path.display()))
        };
        Ok(Self { keys: files.iter().map(read).collect::<Result<Vec<_>>>()?.concat(), files })
    }

    pub async fn unlock(&self, data: &DataDir, store: &Store) -> Result<()> {
        let mut keys = self.keys.clone();
        if keys.is_empty() {
            ensure!(
                !store.has_data_key().await?,
                "the database is encrypted, and {} is missing; restore that from a backup, or name \
                 its copy in encryption_key_file",
                data.path(OWN_FILE).display()
            );
            data.write(OWN_FILE, format!("{}\n", random_hex::<32>()).as_bytes())?;
            keys = read_file(&data.path(OWN_FILE))?;
        }
        if !store.unlock(&keys).await? {
            let files = Vec::from_iter(self.files.iter().map(|it| it.display().to_string()));
            bail!(
                "the database was encrypted with another key than those in {}; add that key there, \
                 on a line of its own",
                files.join(" and ")
            );
        }
        Ok(())
    }
}

fn read_file(path: &Path) -> Result<Vec<KeyBytes>> {
    parse(&String::from_utf8(std::fs::read(path)?).ok().context("save it as UTF-8")?)
}

fn parse(text: &str) -> Result<Vec<KeyBytes>> {
    let key = |word: &str| HEXLOWER_PERMISSIVE.decode(word.as_bytes()).ok()?.try_into().ok();
    let keys: Option<Vec<_>> =
        text.trim_start_matches('\u{feff}').split_whitespace().map(key).collect();
    let form = "each line must have 64 hexadecimal digits, as from `openssl rand -hex 32`";
    keys.filter(|keys| !keys.is_empty()).context(form)
}

/// Encrypts what earlier releases have stored, as soon as no node needs it plain.
pub async fn encrypt_earlier_rows(store: Store) {
    if !store.is_encrypting() {
        tracing::warn!("nothing is encrypted until every node of the cluster has been upgraded");
    }
    while !store.try_encrypting().await.unwrap_or(false) {
        sleep(POLL_INTERVAL).await;
    }
    for delay in [Duration::ZERO, LAST_PASS_DELAY] {
        sleep(delay).await;
        loop {
            match store.encrypt_earlier_rows().await {
                Ok(0) => break,
                Ok(count) => tracing::info!(count, "encrypted the database's earlier secrets"),
                Err(error) => {
                    tracing::warn!("encrypting the database's earlier secrets: {error}");
                    sleep(LAST_PASS_DELAY).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_any_editor_is_read_and_a_short_key_is_not() {
        let (first, second) = ("ab".repeat(32), "0F".repeat(32));
        let text = format!("\u{feff}{first}\r\n\r\n{second} \r\n");
        assert_eq!(parse(&text).unwrap(), [[0xab; 32], [0x0f; 32]]);
        for wrong in ["", "\n", &first[2..], &format!("{first}\nhunter2")] {
            assert!(!parse(wrong).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
