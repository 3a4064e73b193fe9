//! Makes a dataset of a volume: an erofs image, which guests map as they do their layers.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_common::{Error, Result};
use sandboxd_oci::{Kind, UnpackLimits, unpack};
use sandboxd_store::{VolumeRecord, now};
use sandboxd_volume_server::Order;
use tempfile::{NamedTempFile, TempDir};
use tokio::net::unix::pipe;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::servers::{Source, outcome};
use crate::state::Volumes;

/// For what a server has yet to report, and for an image's padding.
const SLACK_BYTES: u64 = 4 << 20;
/// No layer has this height.
const IMAGE_HEIGHT: usize = 0xfffe;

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

    /// The files are unpacked in the data folder first, since `mkfs.erofs` reads real ones.
    async fn make_image(&self, volume: &VolumeRecord) -> Result<u64> {
        let (folders, team, bytes) = (self.folders()?, &volume.team, volume.bytes + SLACK_BYTES);
        let mut claim = self.admission.claim_storage(team);
        claim.grow_to(bytes)?;
        let own = folders.clone();
        let room = self
            .admission
            .volume_storage_left(team, spawn_blocking(move || own.free_bytes()).await?);
        if room < bytes {
            return Err(Error::OverQuota(format!(
                "freezing it needs room for two more copies of its {} MiB, and the team has too \
                 little left (limits.storage_mib_per_team)",
                bytes >> 20
            )));
        }
        let tree = TempDir::new_in(&self.servers.folder).context("making a scratch folder")?;
        let unpacked = self.export(volume, tree.path(), room).await;
        let image = folders.image(&volume.id);
        let pack = move || {
            // The scratch folder is removed on this thread, whatever has happened.
            let (tree, ()) = (tree, unpacked?);
            let folder = image.parent().expect("it was joined");
            let draft = NamedTempFile::new_in(folder)?;
            fs::set_permissions(&tree, Permissions::from_mode(0o755))?;
            let newest = now().as_second().cast_unsigned();
            pmem_base::build_base(tree.path(), draft.path(), newest, IMAGE_HEIGHT)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o444))?;
            fs::File::open(&draft)?.sync_all()?;
            draft.persist(&image)?;
            fs::File::open(folder)?.sync_all()?;
            anyhow::Ok(image.metadata()?.len())
        };
        Ok(spawn_blocking(pack).await?.context("making the dataset's image")?)
    }

    async fn export(&self, volume: &VolumeRecord, tree: &Path, bytes: u64) -> anyhow::Result<()> {
        let (reader, writer) = std::io::pipe()?;
        let source = Source::Volume(volume.id.clone());
        let order = self.servers.order(&source, &Order::Export, &[writer.as_fd()]).await?;
        drop(writer);
        let tar =
            ReaderStream::with_capacity(pipe::Receiver::from_owned_fd(reader.into())?, 1 << 20);
        let mut room = UnpackLimits { bytes, files: u64::MAX };
        let unpacked = unpack(Kind::Volume, tar.err_into().boxed(), tree, &mut room).await;
        // A tar that breaks off between two files looks whole.
        unpacked.and(outcome(&order).await.map(drop))
    }
}
