//! Queues saves by team, and sets aside the space that each may write before it begins.

use std::sync::Arc;

use sandboxd_common::Result;
use sandboxd_store::TeamId;

use crate::Admission;
use crate::space::Need;
use crate::storage::Storage;
use crate::turns::{Turn, Turns};

/// A turn to save, and the space for it. Both are given back when this is dropped.
#[derive(Debug)]
pub struct SaveTurn {
    turn: Option<Turn>,
    turns: Turns,
    storage: Arc<Storage>,
    team: TeamId,
    need: Need,
}

impl SaveTurn {
    /// Lets others have the turn during `wait`, and then queues for it again. The space is kept.
    pub async fn step_aside_for<T, E>(
        &mut self,
        wait: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.turn = None;
        let outcome = wait.await?;
        self.turn = self.turns.take(&self.team).await;
        Ok(outcome)
    }
}

impl Drop for SaveTurn {
    fn drop(&mut self) {
        self.storage.space.lock().end_save(&self.team, self.need);
        self.storage.save_ended.notify_waiters();
        self.storage.changed.notify_one();
    }
}

impl Admission {
    /// Waits for a turn to take a snapshot, all of which adds to what the team stores.
    pub async fn turn_to_save(&self, team: &TeamId, bytes_needed: u64) -> Result<SaveTurn> {
        self.save_turn(team, Need::WithinQuota { bytes: bytes_needed, growth: bytes_needed }).await
    }

    /// Waits for a turn to pause a sandbox. Its disk only moves into the snapshot, so only its
    /// memory counts against the team. If the node is being emptied, it is a rescue.
    pub async fn turn_to_pause(
        &self,
        team: &TeamId,
        disk_bytes: u64,
        memory_bytes: u64,
    ) -> Result<SaveTurn> {
        let bytes = disk_bytes + memory_bytes;
        match self.tasks.is_stopping() || self.membership.is_draining() {
            true => self.turn_to_rescue(team, bytes).await,
            false => self.save_turn(team, Need::WithinQuota { bytes, growth: memory_bytes }).await,
        }
    }

    /// Waits for a turn to save files that would otherwise be lost or damaged. No quota applies,
    /// and it may use most of the reserve.
    pub async fn turn_to_rescue(&self, team: &TeamId, bytes_needed: u64) -> Result<SaveTurn> {
        self.save_turn(team, Need::Rescue { bytes: bytes_needed }).await
    }

    async fn save_turn(&self, team: &TeamId, need: Need) -> Result<SaveTurn> {
        loop {
            // This queue has no limit, so there is always a turn in the end.
            let turn = self.saving.take(team).await;
            let save_ended = self.storage.save_ended.notified();
            let (quota, free) = (self.storage_quota(team), self.free_disk_bytes()?);
            let (checked, fits_alone) = {
                let mut space = self.storage.space.lock();
                let checked = space.check(team, quota, free, need);
                let fits_alone = space.check(team, quota, free + space.set_aside, need).is_ok();
                if checked.is_ok() {
                    space.begin_save(team, need);
                }
                (checked, fits_alone)
            };
            match checked {
                Ok(()) => {
                    let (turns, storage) = (self.saving.clone(), self.storage.clone());
                    return Ok(SaveTurn { turn, turns, storage, team: team.clone(), need });
                }
                // Most saves write less than was set aside for them, so it may fit afterwards.
                Err(_) if fits_alone => {
                    drop(turn);
                    save_ended.await;
                }
                Err(shortage) => return Err(self.no_room(team, shortage, need.bytes())),
            }
        }
    }
}
