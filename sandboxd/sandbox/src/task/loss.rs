//! What a sandbox's task does when its VM is lost, powers off or reboots.
//!
//! ```text
//! running --> paused, with its disk in a stopped slot --> paused, with its disk in a snapshot
//!    ^  |                      ^
//!    '--+-- a reboot ----------' if the boot fails
//! ```
//!
//! The slot stays until a row refers to the snapshot, through restarts of the daemon and for as
//! long as the data folder has no room for one.

use std::ops::ControlFlow;

use anyhow::Context;
use sandboxd_common::Result;
use sandboxd_store::{Base, Cause, Keep};
use tokio::time::Instant;

use super::backoff::Backoff;
use super::resume::Restart;
use super::{PANIC_RETRY_DELAY, Task};
use crate::registry::public_part;

impl Task {
    /// Pauses the sandbox with the disk that its lost VM has left.
    pub(super) async fn keep_disk(&mut self, cause: &'static str, reason: &str) -> ControlFlow<()> {
        self.services.metrics.lost(cause);
        let mut record = self.draft();
        let is_here = self.vm.is_some() || self.stopped.is_some();
        // In a cluster, the node that has the disk may come back.
        let is_unsaved = is_here || self.services.membership.has_peers();
        if !is_unsaved && !record.has_own_snapshot() {
            return self.end(cause, &format!("{reason}, and its disk is gone")).await;
        }
        let keep = if is_here || !record.has_own_snapshot() { Keep::Disk } else { Keep::Memory };
        record.mark_paused(Cause::Crash, keep, Some(reason.into()));
        record.paused.iter_mut().for_each(|paused| paused.is_unsaved = is_unsaved);
        let why = public_part(reason);
        self.kill_vm(&format!("is paused, and connect boots it from its disk, because {why}"));
        if let Err(error) = self.commit(record.clone(), "recording the loss of its VM").await {
            // If the row stays as it is, the next daemon comes to the same conclusion.
            tracing::error!("{error}");
            self.is_row_unsure = true;
            self.publish(record);
        }
        // A client whose stream breaks asks at once, so its connections are cut after the write.
        self.stop_vm().await;
        self.reservation = None;
        tracing::warn!(cause, "paused, because {reason}");
        ControlFlow::Continue(())
    }

    /// The API reports it as running throughout, and traffic waits for the boot.
    pub(super) async fn reboot(&mut self, reason: &str) -> ControlFlow<()> {
        self.kill_vm("is rebooting, which ends its commands and keeps its files");
        self.stop_vm().await;
        let boot = async {
            let stopped = self.stopped.as_ref().context("it has no disk")?;
            let record = self.sandbox.record();
            let snapshot = self.kills.unless_killed(stopped.save_disk(&record)).await?;
            self.restart(snapshot, Keep::Disk, Restart::Unasked { fault: Some(reason) }).await
        };
        match boot.await {
            // A start command that reboots would otherwise keep this task busy for good.
            Ok(()) if self.vm.as_ref().is_some_and(|vm| vm.has_shut_down()) => {
                self.keep_disk("reboot", &format!("{reason}, and shut down as it booted")).await
            }
            Ok(()) => {
                self.services.metrics.lost("reboot");
                ControlFlow::Continue(())
            }
            Err(error) => {
                self.keep_disk("reboot", &format!("{reason} and did not come up; {error}")).await
            }
        }
    }

    /// `outcome` follows the sandbox's id in what the clients of its open streams are told.
    fn kill_vm(&self, outcome: &str) {
        if let Some(guest) = self.sandbox.guest() {
            guest.explain_loss(format!("sandbox {} {outcome}", self.sandbox.record().id));
        }
        self.withdraw_guest();
        self.vm.iter().for_each(|vm| vm.kill());
    }

    pub(super) async fn stop_vm(&mut self) {
        if let Some(vm) = self.vm.take() {
            (self.stopped, self.save_retry) = (Some(vm.stop().await), Backoff::new());
        }
    }

    /// Saves the disk with no caller waiting for it, and sets the time of the next attempt.
    pub(super) async fn try_saving_stopped_disk(&mut self) {
        // In case it panics.
        self.save_retry.at = Instant::now() + PANIC_RETRY_DELAY;
        if let Err(error) = self.save_stopped_disk().await {
            if !self.save_retry.has_failed() {
                tracing::error!("its disk stays in its slot for now: {error}");
            }
            self.save_retry.note_failure(&error, &self.services.admission);
        }
    }

    /// If its lost VM has left a disk, makes that the snapshot in which the sandbox is paused.
    pub(super) async fn save_stopped_disk(&mut self) -> Result<()> {
        let Some(stopped) = &self.stopped else {
            return Ok(());
        };
        let mut record = self.draft();
        let snapshot = self.kills.unless_killed(stopped.save_disk(&record)).await?;
        record.base = Some(Base::own(snapshot.id().into()));
        let paused = record.paused.as_mut().context("it is not paused")?;
        (paused.keep, paused.is_unsaved) = (Keep::Disk, false);
        self.commit(record, "saving the change").await?;
        self.discard_stopped_disk();
        tracing::info!(snapshot = snapshot.id(), "saved the disk of its lost VM");
        Ok(())
    }

    /// Call this only once its row no longer needs that disk.
    pub(super) fn discard_stopped_disk(&mut self) {
        self.save_retry = Backoff::new();
        self.stopped.take().into_iter().for_each(|stopped| stopped.discard());
    }
}
