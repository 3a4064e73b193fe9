//! Makes a dataset of a volume: an erofs image, which guests map as they do their layers.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_common::{Error, Result};
use sandboxd_converter::{Kind, Limits};
use sandboxd_store::VolumeRecord;
use sandboxd_volume_server::Order;
use tempfile::NamedTempFile;
use tokio::net::unix::pipe;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::servers::{Source, outcome};
use crate::state::Volumes;

/// For what a server has yet to report, and for an image's padding.
const SLACK_BYTES: u64 = 4 << 20;

impl Volumes {
    /// It goes on if the caller hangs up. A volume whose freeze was cut short by a crash is
    /// read-only, and freezing it again gives it its image.
    pub async fn freeze(self: &Arc<Self>, volume: VolumeRecord) -> Result<VolumeRecord> {
        let (this, (done, frozen)) = (self.clone(), tokio::sync::oneshot::channel());
        self.tasks.spawn_until_stopped(async move {
            let _turn = this.turns.lock(volume.id.clone()).await;
            let _ = done.send(this.freeze_now(&volume).await);
        });
        frozen.await.map_err(|_| Error::stopping())?
    }

    async fn freeze_now(&self, asked: &VolumeRecord) -> Result<VolumeRecord> {
        let volume = self.find(&asked.team, &asked.id).await?;
        if volume.image_bytes.is_some() {
            return Ok(volume);
        }
        if !volume.is_frozen {
            self.check_unused(&volume, "frozen").await?;
            self.store.set_volume_frozen(&volume.id, true).await?;
        }
        let make = async {
            // A create may have been under way.
            if !volume.is_frozen {
                self.check_unused(&volume, "frozen").await?;
            }
            self.make_image(&volume).await
        };
        match make.await {
            Ok(bytes) => self.store.set_volume_image(&volume.id, bytes).await?,
            Err(error) => {
                self.store.set_volume_frozen(&volume.id, volume.is_frozen).await?;
                return Err(error);
            }
        }
        self.count_bytes().await?;
        self.find(&volume.team, &volume.id).await
    }

    async fn make_image(&self, volume: &VolumeRecord) -> Result<u64> {
        let (folders, team, bytes) = (self.folders()?, &volume.team, volume.bytes + SLACK_BYTES);
        let own = folders.clone();
        let room = self
            .admission
            .volume_storage_left(team, spawn_blocking(move || own.free_bytes()).await?);
        if room < bytes {
            return Err(Error::OverQuota(format!(
                "freezing it needs room for another copy of its {} MiB, and the team has too \
                 little left (limits.storage_mib_per_team)",
                bytes >> 20
            )));
        }
        let mut claim = self.admission.claim_storage(team);
        if self.is_on_data_disk {
            claim.grow_to(bytes)?;
        }
        let (folder, image) = (folders.of(&volume.id), folders.image(&volume.id));
        let make = async {
            let draft = NamedTempFile::new_in(&folder)?;
            self.convert(volume, draft.path(), room).await?;
            let keep = move || {
                draft.as_file().sync_all()?;
                draft.persist(&image)?;
                File::open(folder)?.sync_all()?;
                anyhow::Ok(image.metadata()?.len())
            };
            spawn_blocking(keep).await?
        };
        Ok(make.await.context("making the dataset's image")?)
    }

    async fn convert(&self, volume: &VolumeRecord, image: &Path, bytes: u64) -> anyhow::Result<()> {
        let (reader, writer) = std::io::pipe()?;
        let source = Source::Volume(volume.id.clone());
        let order = self.servers.order(&source, &Order::Export, &[writer.as_fd()]).await?;
        drop(writer);
        let tar =
            ReaderStream::with_capacity(pipe::Receiver::from_owned_fd(reader.into())?, 1 << 20);
        let room = Limits { bytes, files: u64::MAX };
        let converted =
            self.converter.convert(Kind::Volume, tar.err_into().boxed(), image, room).await;
        // A tar that breaks off between two files looks whole.
        converted.and(outcome(&order).await.map(drop))
    }
}
