//! What a cluster's backup has in the place of a data folder's files: its database, copied to a
//! SQLite file, and the files of its bucket.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandboxd_cluster::BucketBackup;
use sandboxd_store::Store;

use super::{DATA_ARCHIVE, DATABASE_COPY, archive};
use crate::config::Config;
use crate::data_dir::{API_KEY, DataDir};
use crate::encryption::Keys;
use crate::identity::cluster_id;

const BUCKET: &str = "bucket";
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// Waits until the bucket has all that has been paused, saved or built so far.
pub async fn wait_for_uploads(live: &Store) -> Result<()> {
    let (mut awaited, began) = (live.awaiting_upload().await?, Instant::now());
    while !awaited.is_empty() {
        ensure!(
            began.elapsed() < UPLOAD_TIMEOUT,
            "{} snapshots or templates have not reached the bucket in {UPLOAD_TIMEOUT:?}; the \
             nodes' logs say why",
            awaited.len()
        );
        tokio::time::sleep(Duration::from_millis(500)).await;
        awaited = &awaited & &live.awaiting_upload().await?;
    }
    Ok(())
}

/// Fills the new `dump`, and copies the bucket's files to the `backup`. Returns how many sandboxes
/// were not paused in a snapshot that the bucket has.
pub async fn save(
    config: &Config,
    data: &DataDir,
    live: &Store,
    dump: &Store,
    backup: &Path,
) -> Result<usize> {
    let url = config.database_url.as_ref().context("it is no cluster")?;
    dump.dump_from(url).await.context("copying the database")?;
    Keys::read(data, config, true)?.unlock(data, dump).await?;
    let (unsaved, folder) = (dump.keep_what_is_durable().await?, backup.join(BUCKET));
    DirBuilder::new().mode(0o700).create(&folder)?;
    BucketBackup::new(&config.s3, &cluster_id(live).await?, dump, &folder)?.download().await?;
    Ok(unsaved)
}

/// A backup's database, on its way to an empty one.
pub struct Restoring {
    url: String,
    dump: Store,
    folder: tempfile::TempDir,
}

impl Restoring {
    /// Fills the bucket. The new database has an id of its own, so no object of another cluster's is
    /// ever overwritten or deleted, even in the same bucket.
    pub async fn begin(config: &Config, url: &str, data: &DataDir, backup: &Path) -> Result<Self> {
        let target = Store::connect(url, "").await?;
        ensure!(
            !target.has_teams().await? && target.nodes().await?.is_empty(),
            "the database at database_url has data already; give an empty one"
        );
        let folder = tempfile::tempdir_in(data.root())?;
        archive::unpack(&backup.join(DATA_ARCHIVE), folder.path())?;
        let dump = Store::open(&folder.path().join(DATABASE_COPY)).await?;
        Keys::read(data, config, true)?.unlock(data, &dump).await?;
        let id = cluster_id(&target).await?;
        BucketBackup::new(&config.s3, &id, &dump, &backup.join(BUCKET))?.upload().await?;
        Ok(Self { url: url.into(), dump, folder })
    }

    pub async fn finish(self, data: &DataDir) -> Result<()> {
        if let Ok(key) = fs::read(self.folder.path().join(API_KEY)) {
            data.write(API_KEY, &key)?;
        }
        self.dump.load_into(&self.url).await.context("filling the database")
    }
}
