//! Lets a team store more, or says why it may not.

use std::collections::HashMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use sandboxd_common::{Error, Result};
use sandboxd_store::{Quota, TeamId};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Admission;
use crate::disk_usage::DiskUsage;
use crate::space::{Need, SHARE_FACTOR, Shortage, Space};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
const ADVICE: &str =
    "kill sandboxes, delete snapshots, templates or volumes, or empty the build cache";

#[derive(Debug, Default)]
pub struct Storage {
    pub space: Mutex<Space>,
    pub save_ended: Notify,
    /// Wakes the task that measures.
    pub changed: Notify,
}

/// Bytes that an upload or a build has written, and that no row names yet.
#[derive(Debug)]
pub struct StorageClaim {
    admission: Arc<Admission>,
    team: TeamId,
    bytes: u64,
}

impl StorageClaim {
    /// Fails if the team may not store that much.
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes);
        if more > 0 {
            self.admission.check_storage(&self.team, more)?;
            self.admission.storage.space.lock().of_mut(&self.team).claimed += more;
            self.bytes = bytes;
        }
        Ok(())
    }

    /// Grows with the few files in `folder` while `work` writes them, and cancels `work` if the
    /// team may not store that much.
    pub async fn follow<T>(
        &mut self,
        folder: PathBuf,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut work = pin!(work);
        loop {
            let done = timeout(FOLLOW_INTERVAL, &mut work).await.ok().transpose()?;
            let folder = folder.clone();
            self.grow_to(spawn_blocking(move || DiskUsage::of(&folder).bytes).await?)?;
            if let Some(done) = done {
                return Ok(done);
            }
        }
    }
}

impl Drop for StorageClaim {
    fn drop(&mut self) {
        let mut space = self.admission.storage.space.lock();
        let used = space.of_mut(&self.team);
        used.claimed -= self.bytes;
        used.new_templates += self.bytes;
        self.admission.storage.changed.notify_one();
    }
}

impl Admission {
    /// How many more bytes the team may store now, by its quota or its share, and by the reserve.
    pub fn storage_left(&self, team: &TeamId) -> u64 {
        let (quota, free) = (self.storage_quota(team), self.free_disk_bytes().unwrap_or(0));
        self.storage.space.lock().left(team, quota, free)
    }

    /// How many more bytes the team may store in volumes, whose file system has `free` bytes.
    pub fn volume_storage_left(&self, team: &TeamId, free: u64) -> u64 {
        let quota = self.storage_quota(team);
        self.storage.space.lock().left_for_volumes(team, quota, free)
    }

    /// Says what each team's volumes take, and whether they lie beside the data folder.
    pub fn set_volume_bytes(&self, by_team: HashMap<TeamId, u64>, are_on_this_disk: bool) {
        let mut space = self.storage.space.lock();
        space.has_volumes = are_on_this_disk;
        space.set_for_all(by_team, |used| &mut used.volumes);
    }

    pub fn add_volume_bytes(&self, team: &TeamId, growth: i64) {
        let mut space = self.storage.space.lock();
        let used = space.of_mut(team);
        used.volumes = used.volumes.saturating_add_signed(growth);
    }

    /// Says what each team's running sandboxes' disks take. A team that is left out has none.
    pub fn set_running_disk_bytes(&self, by_team: HashMap<TeamId, u64>) {
        self.storage.space.lock().set_for_all(by_team, |used| &mut used.running_disks);
    }

    /// Says that a team has gained a template, which is then measured.
    pub fn template_added(&self, team: &TeamId) {
        self.storage.space.lock().of_mut(team).new_templates += 1;
        self.storage.changed.notify_one();
    }

    pub fn claim_storage(self: &Arc<Self>, team: &TeamId) -> StorageClaim {
        StorageClaim { admission: self.clone(), team: team.clone(), bytes: 0 }
    }

    /// Fails unless the team may store `bytes` more. With 0, it fails if the team may store none.
    pub fn check_storage(&self, team: &TeamId, bytes: u64) -> Result<()> {
        match self.find_shortage(team, bytes, self.free_disk_bytes()?) {
            None => Ok(()),
            Some(Shortage::Disk) => Err(self.disk_is_low()),
            Some(shortage) => Err(self.no_room(team, shortage, bytes)),
        }
    }

    /// Fails if the data folder is down to its reserve.
    pub fn check_disk(&self) -> Result<()> {
        let kept = self.storage.space.lock().kept;
        self.check_reserve(self.free_disk_bytes()?.saturating_sub(kept))
    }

    pub(crate) fn check_reserve(&self, free: u64) -> Result<()> {
        let reserve = u64::from(self.limits.disk_reserve_mib) << 20;
        match free < reserve {
            true => Err(self.disk_is_low()),
            false => Ok(()),
        }
    }

    /// A new sandbox has a disk to write to, so its team must have room for one.
    pub(crate) fn check_storage_for_sandbox(&self, team: &TeamId, free: u64) -> Result<()> {
        match self.find_shortage(team, 0, free) {
            None => Ok(()),
            Some(Shortage::Disk) => Err(self.disk_is_low()),
            // A share is of one node's disk, and this answer makes a cluster try the next node.
            Some(Shortage::Share) if self.membership.has_peers() => {
                Err(Error::Busy(self.no_room(team, Shortage::Share, 0).to_string()))
            }
            Some(shortage) => Err(self.no_room(team, shortage, 0)),
        }
    }

    fn find_shortage(&self, team: &TeamId, bytes: u64, free: u64) -> Option<Shortage> {
        let quota = self.storage_quota(team);
        let need = Need::WithinQuota { bytes: bytes.max(1), growth: bytes.max(1) };
        self.storage.space.lock().check(team, quota, free, need).err()
    }

    pub(crate) fn storage_quota(&self, team: &TeamId) -> Option<u64> {
        self.quota(team, Quota::Storage).map(|mib| u64::from(mib) << 20)
    }

    pub fn free_disk_bytes(&self) -> Result<u64> {
        let space = rustix::fs::statvfs(&self.disks).context("asking for the free disk space")?;
        Ok(space.f_bavail * space.f_frsize)
    }

    /// Counts and words a refusal of something that needed `bytes`.
    pub(crate) fn no_room(&self, team: &TeamId, shortage: Shortage, bytes: u64) -> Error {
        let (used, mib) = (self.storage.space.lock().of(team), bytes.div_ceil(1 << 20));
        let needs = if bytes > 0 { format!(" and needs up to {mib} MiB more") } else { "".into() };
        match shortage {
            Shortage::Quota => {
                let what = format!("stores {} MiB{needs}", used.everywhere() >> 20);
                self.over_quota(team, Quota::Storage, &what, ADVICE)
            }
            Shortage::Share => {
                self.metrics.refused("storage_mib_per_team");
                Error::OverQuota(format!(
                    "the team stores {} MiB{needs}, and with no quota it may have only \
                     {SHARE_FACTOR} times what the data folder has to spare \
                     (limits.storage_mib_per_team); {ADVICE}",
                    self.storage.space.lock().on_this_disk(team) >> 20
                ))
            }
            Shortage::Disk => {
                self.metrics.refused("disk_reserve_mib");
                Error::DiskFull(format!(
                    "the data folder can't spare the {mib} MiB that this may take \
                     (limits.disk_reserve_mib); try again when there is room"
                ))
            }
        }
    }

    fn disk_is_low(&self) -> Error {
        let reserve = self.limits.disk_reserve_mib;
        self.busy(
            "disk_reserve_mib",
            &format!("the data folder has no room beyond its reserve of {reserve} MiB"),
        )
    }
}
