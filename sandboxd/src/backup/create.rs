//! Takes a backup. It copies the database first, and garbage collection waits until every template and
//! snapshot has a link. So the backup has all that the copy refers to. What else it has, the restored
//! daemon removes, as after a crash.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use sandboxd_artifacts::CollectionLock;
use sandboxd_store::{Store, now};
use tokio::task::spawn_blocking;

use super::staging::{Staging, link_tree};
use super::{
    DATA_ARCHIVE, DATABASE_COPY, FORMAT, Manifest, VOLUMES, archive, cluster, volume_archive,
    volumes_folder,
};
use crate::config::Config;
use crate::data_dir::{API_KEY, DataDir};
use crate::encryption::OWN_FILE;
use crate::identity::Identity;

/// Tar fails if a guest replaces a folder by a file just as that is read.
const VOLUME_ATTEMPTS: u32 = 3;

/// `target` must not exist. If this fails or is cancelled, it is removed again.
pub async fn create(config: &Config, target: &Path) -> Result<Manifest> {
    let data = DataDir::existing(&config.data_dir)?;
    if let Some(url) = &config.database_url {
        cluster::check(config, url, &data).await?;
    }
    let (live, staging) =
        (Identity::open_store(&data, config).await?.0, Staging::create(&data.backup())?);
    let target = std::path::absolute(target)?;
    let mut folder = tempfile::Builder::new()
        .prefix(target.file_name().context("the backup's folder needs a name")?)
        .rand_bytes(0)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(target.parent().unwrap_or(&target))
        .with_context(|| format!("creating {}, which must be a new folder", target.display()))?;

    let (is_cluster, database) =
        (config.database_url.is_some(), staging.folder.join(DATABASE_COPY));
    // SQLite keeps the mode of an empty file.
    File::options().write(true).create_new(true).mode(0o600).open(&database)?;
    let taken_at = match is_cluster {
        true => now(),
        false => stage_data_folder(&data, &live, &staging.folder).await?,
    };
    link_tree(&data.path(API_KEY), &staging.folder)?;
    let (copy, mut undurable) = (Store::open(&database).await?, cluster::Undurable::default());
    if is_cluster {
        undurable = cluster::save(config, &data, &live, &copy, &target).await?;
    }
    let inventory = copy.inventory().await?;
    DirBuilder::new().mode(0o700).create(target.join(VOLUMES))?;
    let (mut volumes, mut deleted) = (Vec::new(), Vec::new());
    for id in inventory.volumes.into_iter().filter_map(|it| it.snapshot_id) {
        let is_kept = pack_volume(&live, &volumes_folder(&data, config), &id, &target).await?;
        if is_kept { &mut volumes } else { &mut deleted }.push(id);
    }
    copy.leave_out(&deleted).await?;
    copy.close().await;
    let (files, archive) = (staging.folder.clone(), target.join(DATA_ARCHIVE));
    spawn_blocking(move || archive::pack(&files, &[], &archive)).await??;

    let running_sandboxes = inventory.sandboxes.iter().filter(|it| it.slot.is_some()).count();
    let manifest = Manifest {
        format: FORMAT,
        taken_at,
        is_cluster,
        templates: inventory.templates.len(),
        snapshots: inventory.snapshots.len(),
        paused_sandboxes: inventory.sandboxes.len() - running_sandboxes,
        running_sandboxes: running_sandboxes + undurable.sandboxes,
        left_out: undurable.names,
        volumes,
    };
    manifest.write(&target).with_context(|| format!("finishing {}", target.display()))?;
    folder.disable_cleanup(true);
    Ok(manifest)
}

/// Copies a single daemon's database, and links its files. Returns the time of the copy.
async fn stage_data_folder(data: &DataDir, live: &Store, staging: &Path) -> Result<Timestamp> {
    let templates = data.templates();
    let _lock = spawn_blocking(move || CollectionLock::exclusive(&templates)).await??;
    let taken_at = now();
    live.copy_to(&staging.join(DATABASE_COPY)).await.context("copying the database")?;
    let (sources, links) =
        ([data.templates(), data.snapshots(), data.path(OWN_FILE)], staging.to_owned());
    spawn_blocking(move || sources.iter().try_for_each(|it| link_tree(it, &links))).await??;
    Ok(taken_at)
}

/// Returns false if its owner has deleted it meanwhile.
async fn pack_volume(live: &Store, volumes: &Path, id: &str, target: &Path) -> Result<bool> {
    let mut attempts = 0;
    loop {
        let (folder, archive) = (volumes.join(id), volume_archive(target, id));
        let packed =
            spawn_blocking(move || archive::pack(&folder, &["./trash/*"], &archive)).await?;
        let exists = live.volume(id).await?.is_some();
        attempts += 1;
        if exists && (packed.is_ok() || attempts == VOLUME_ATTEMPTS) {
            return packed.map(|()| true);
        }
        let _ = fs::remove_file(volume_archive(target, id));
        if !exists {
            return Ok(false);
        }
    }
}
