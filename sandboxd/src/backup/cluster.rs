//! What a cluster's backup has in the place of a data folder's files: its database, copied to a
//! SQLite file, and the files of its bucket.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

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

/// Fails unless a backup can be taken with no change to the cluster.
pub async fn check(config: &Config, url: &str, data: &DataDir) -> Result<()> {
    Keys::read(data, config, true)?;
    ensure!(
        Store::is_up_to_date(url).await?,
        "no node of this release has started in the cluster yet; until one has, use pg_dump"
    );
    Ok(())
}

/// What a cluster's backup has only in an earlier state, or not at all.
#[derive(Default)]
pub struct Undurable {
    pub sandboxes: usize,
    pub names: Vec<String>,
}

/// Fills the new `dump`, and copies the bucket's files to the `backup`.
pub async fn save(
    config: &Config,
    data: &DataDir,
    live: &Store,
    dump: &Store,
    backup: &Path,
) -> Result<Undurable> {
    let url = config.database_url.as_ref().context("it is no cluster")?;
    dump.dump_from(url, UPLOAD_TIMEOUT).await.context("copying the database")?;
    Keys::read(data, config, true)?.unlock(data, dump).await?;
    let (names, folder) = (dump.undurable_names().await?, backup.join(BUCKET));
    let sandboxes = dump.keep_what_is_durable().await?;
    DirBuilder::new().mode(0o700).create(&folder)?;
    BucketBackup::new(&config.s3, &cluster_id(live).await?, dump, &folder)?.download().await?;
    Ok(Undurable { sandboxes, names })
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
        let is_in_use = Store::is_in_use(url).await?;
        ensure!(!is_in_use, "the database at database_url has data already; give an empty one");
        let folder = tempfile::tempdir_in(data.root())?;
        archive::unpack(&backup.join(DATA_ARCHIVE), folder.path())?;
        let dump = Store::open(&folder.path().join(DATABASE_COPY)).await?;
        Keys::read(data, config, true)?.unlock(data, &dump).await?;
        let id = cluster_id(&Store::connect(url, "").await?).await?;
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
