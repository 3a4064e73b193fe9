//! Fills an empty data folder, or a cluster's empty database, from a backup. It can be run again after a failure.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sandboxd_store::Store;
use sandboxd_volumes::mark_for_recount;

use super::{
    DATA_ARCHIVE, DATABASE_COPY, Manifest, archive, cluster, volume_archive, volumes_folder,
};
use crate::config::Config;
use crate::data_dir::{DATABASE, DataDir};
use crate::encryption::Keys;
use crate::identity::Identity;

pub struct Restored {
    pub manifest: Manifest,
    /// The volumes whose folders were there already, and which are left as they are.
    pub kept_volumes: Vec<String>,
}

/// It blocks the thread.
pub async fn restore(config: &Config, backup: &Path) -> Result<Restored> {
    let manifest = Manifest::read(backup)?;
    match (manifest.is_cluster, &config.database_url) {
        (true, None) => {
            bail!("this is a cluster's backup, so the config needs database_url and [s3]")
        }
        (false, Some(_)) => bail!(
            "this is a single daemon's backup; restore it with no database_url, and then run \
             `sandboxd node import`"
        ),
        _ => {}
    }
    let (data, _lock) = DataDir::claim(&config.data_dir)?;
    // SQLite would apply another database's log to this one.
    let log_of = |database| data.path(&format!("{database}-wal"));
    ensure!(
        !data.has_database() && !log_of(DATABASE).exists() && !Identity::exists(&data),
        "{} has data already; move that folder away, or give another --data-dir",
        data.root().display()
    );
    if let Some(url) = &config.database_url {
        let restoring = cluster::Restoring::begin(config, url, &data, backup).await?;
        let kept_volumes = restore_volumes(&data, config, backup, &manifest.volumes)?;
        return restoring.finish(&data).await.map(|()| Restored { manifest, kept_volumes });
    }
    if log_of(DATABASE_COPY).exists() {
        fs::remove_file(log_of(DATABASE_COPY))?;
    }
    let mode = data.root().metadata()?.permissions();
    let unpacked = archive::unpack(&backup.join(DATA_ARCHIVE), data.root());
    fs::set_permissions(data.root(), mode)?;
    unpacked?;

    let store = Store::open(&data.path(DATABASE_COPY)).await?;
    Keys::read(&data, config, false)?.unlock(&data, &store).await?;
    store.settle_active_sandboxes().await?;
    store.close().await;
    let kept_volumes = restore_volumes(&data, config, backup, &manifest.volumes)?;

    rustix::fs::sync();
    ensure!(!log_of(DATABASE_COPY).exists(), "the database was not closed cleanly; try again");
    fs::rename(data.path(DATABASE_COPY), data.path(DATABASE))?;
    File::open(data.root())?.sync_all()?;
    Ok(Restored { manifest, kept_volumes })
}

/// Returns those that were there already. The others get their names only when all are whole, so a
/// failure leaves nothing that the next restore would keep.
fn restore_volumes(
    data: &DataDir,
    config: &Config,
    backup: &Path,
    ids: &[String],
) -> Result<Vec<String>> {
    let (folder, mut private) = (volumes_folder(data, config), DirBuilder::new());
    private.mode(0o700);
    if config.volumes.folder.is_none() && !folder.exists() {
        private.create(&folder)?;
    }
    let unfinished = folder.join("restoring");
    if unfinished.exists() {
        fs::remove_dir_all(&unfinished)?;
    }
    private.create(&unfinished).with_context(|| format!("creating {}", unfinished.display()))?;
    let (kept, missing): (Vec<_>, Vec<_>) =
        ids.iter().cloned().partition(|id| folder.join(id).exists());
    for id in &missing {
        private.create(unfinished.join(id))?;
        archive::unpack(&volume_archive(backup, id), &unfinished.join(id))?;
    }
    rustix::fs::syncfs(File::open(&unfinished)?)?;
    missing.iter().try_for_each(|id| fs::rename(unfinished.join(id), folder.join(id)))?;
    fs::remove_dir(unfinished)?;
    // Their files were read later than their rows.
    ids.iter().try_for_each(|id| mark_for_recount(&data.volume_servers(), id))?;
    Ok(kept)
}
