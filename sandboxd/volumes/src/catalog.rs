//! Creates, finds and deletes volumes.

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use sandboxd_common::{Error, Result};
use sandboxd_store::{TeamId, VolumeRecord, now, random_hex};
use sandboxd_volume_server::Order;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::servers::{Source, outcome};
use crate::settings::{NAME_RULE, is_valid_name};
use crate::state::Volumes;

const COUNT_INTERVAL: Duration = Duration::from_secs(2);
const DELETE_INTERVAL: Duration = Duration::from_secs(5);
/// A delete waits this long for the files to be gone, and then goes on in the background.
const DELETE_WAIT: Duration = Duration::from_secs(10);
/// After this long, any node finishes a delete that another has begun.
const DELETE_TAKEOVER: SignedDuration = SignedDuration::from_secs(60);

impl Volumes {
    pub async fn create(&self, team: &TeamId, name: &str) -> Result<VolumeRecord> {
        if !is_valid_name(name) {
            return Err(Error::Invalid(format!("a volume's name has {NAME_RULE}")));
        }
        let (folders, most) = (self.folders()?, self.settings.per_team);
        let volume = VolumeRecord {
            id: random_hex::<12>(),
            team: team.clone(),
            name: name.into(),
            bytes: 0,
            image_bytes: None,
            is_frozen: false,
            created_at: now(),
        };
        let (store, uid) = (self.store.clone(), self.servers.uid);
        // In a task, so that a caller that hangs up leaves no folder without a row.
        let create = async move {
            let (own, id) = (folders.clone(), volume.id.clone());
            spawn_blocking(move || own.create(&id, uid)).await??;
            if store.insert_volume(&volume, most).await? {
                return Ok(volume);
            }
            spawn_blocking(move || folders.remove(&volume.id)).await??;
            Err(match store.volume_named(&volume.team, &volume.name).await? {
                Some(_) => Error::Conflict(format!("the volume '{}' exists", volume.name)),
                None => {
                    Error::OverQuota(format!("the team has its {most} volumes (volumes.per_team)"))
                }
            })
        };
        self.tasks.spawn(create).await?
    }

    /// Takes an id or a name.
    pub async fn find(&self, team: &TeamId, given: &str) -> Result<VolumeRecord> {
        let missing = || Error::NotFound(format!("there is no volume '{given}'"));
        if !is_valid_name(given) {
            return Err(missing());
        }
        match self.store.volume(given).await?.filter(|it| it.team == *team) {
            Some(volume) => Ok(volume),
            None => self.store.volume_named(team, given).await?.ok_or_else(missing),
        }
    }

    pub async fn delete(self: &Arc<Self>, volume: VolumeRecord) -> Result<()> {
        self.folders()?;
        if !self.store.mark_volume_deleted(&volume).await? {
            self.check_unused(&volume, "deleted").await?;
            return Err(Error::Busy("the volume has just been in use; try again".into()));
        }
        let (this, (done, deleted)) = (self.clone(), tokio::sync::oneshot::channel());
        self.tasks.spawn_until_stopped(async move {
            this.delete_files(&volume.id).await;
            let _ = done.send(());
        });
        let _ = timeout(DELETE_WAIT, deleted).await;
        Ok(())
    }

    pub(crate) async fn check_unused(&self, volume: &VolumeRecord, done: &str) -> Result<()> {
        match &self.store.sandboxes_with_volume(volume).await?[..] {
            [] => Ok(()),
            some => Err(Error::Conflict(format!(
                "the volume '{}' can't be {done} while sandboxes have it, such as {}; kill them \
                 first",
                volume.name,
                some.join(", ")
            ))),
        }
    }

    /// Counts what other nodes have written, and finishes deletes. It never returns.
    pub async fn keep_up(self: Arc<Self>) {
        let count = async {
            loop {
                sleep(COUNT_INTERVAL).await;
                // The last count holds while the database is down.
                let _ = self.count_bytes().await;
            }
        };
        let delete = async {
            while self.servers.folders.is_some() {
                let deleted = self.store.volumes_deleted_before(now() - DELETE_TAKEOVER).await;
                for id in deleted.unwrap_or_default() {
                    self.delete_files(&id).await;
                }
                sleep(DELETE_INTERVAL).await;
            }
        };
        tokio::join!(count, delete);
    }

    /// If this fails, the row stays, and it is tried again.
    async fn delete_files(&self, id: &str) {
        let delete = async {
            let (_turn, folders) = (self.turns.lock(id.into()).await, self.folders()?);
            let (own, own_id) = (folders.clone(), id.to_owned());
            if spawn_blocking(move || own.has_files(&own_id)).await?? {
                let source = Source::Volume(id.into());
                outcome(&self.servers.order(&source, &Order::Empty, &[]).await?).await?;
            }
            let own_id = id.to_owned();
            spawn_blocking(move || folders.remove(&own_id)).await??;
            self.store.forget_volume(id).await?;
            self.count_bytes().await
        };
        if let Err(error) = delete.await {
            tracing::warn!("deleting the files of the volume {id}: {error}");
        }
    }
}
