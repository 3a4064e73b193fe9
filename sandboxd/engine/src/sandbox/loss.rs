//! What a sandbox's task does when its VM is lost, powers off or reboots.
//!
//! ```text
//! running --> paused, with its disk in a stopped slot --> paused, with its disk in a snapshot
//!    ^  |                      ^
//!    '--+-- a reboot ----------' if the boot fails
//! ```
//!
//! The slot stays until a row names the snapshot, through restarts and for as long as the data
//! folder has no room for one.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use sandboxd_runtime::{DISK_PATHS, disk_left_in};
use sandboxd_snapshot::{Draft, GuestRam, MemorySource, Source};
use sandboxd_store::{Base, Cause, Keep};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::task::Task;
use super::transitions::Restart;
use crate::Error;
use crate::cluster::Need;
use crate::crash_point::crash_point;
use crate::seed::Saved;

/// A save that fails for want of room fills the disk for a moment, so it is seldom repeated.
const SAVE_RETRY_DELAY: Duration = Duration::from_secs(60);

impl Task {
    pub async fn keep_disk(&mut self, cause: &'static str, reason: &str) -> ControlFlow<()> {
        self.engine.metrics.lost(cause);
        let mut record = self.copy_of_record();
        // In a cluster, the node that has the disk may come back.
        let is_here = self.run.is_some() || self.stopped.is_some();
        let is_unsaved = is_here || self.engine.node.is_some();
        if !is_unsaved && !record.has_own_snapshot() {
            return self.end(cause, &format!("{reason}, and its disk is gone")).await;
        }
        let keep = if is_here || !record.has_own_snapshot() { Keep::Disk } else { Keep::Memory };
        record.mark_paused(Cause::Crash, keep, Some(reason.into()));
        record.paused.iter_mut().for_each(|paused| paused.is_unsaved = is_unsaved);
        // What follows a semicolon is for its team alone.
        let brief = reason.split(';').next().unwrap_or_default();
        self.withdraw_vm(format!("is paused, and connect boots it from its disk, because {brief}"));
        // If the row stays as it is, the next start comes to the same conclusion.
        if let Err(error) = self.sandbox.write_row(&self.engine.store, &record).await {
            tracing::error!("recording the loss of its VM: {error:#}");
            self.sandbox.is_row_unsure.store(true, Ordering::SeqCst);
        }
        *self.sandbox.record.write() = record.into();
        // A client whose stream breaks asks at once, so the link goes after the row.
        self.stop_vm().await;
        self.reservation = None;
        tracing::warn!(cause, "paused, because {reason}");
        ControlFlow::Continue(())
    }

    /// To its owner it runs all along, and traffic waits for the boot.
    pub async fn reboot(&mut self, reason: &str) -> ControlFlow<()> {
        self.withdraw_vm("is rebooting, which ends its commands and keeps its files".into());
        self.stop_vm().await;
        let boot = async {
            let saved = self.snapshot_of_stopped_slot().await?;
            self.restart(saved, Keep::Disk, Restart::Unasked(Some(reason))).await
        };
        match boot.await {
            // Its start command has done that, and would keep this task from all else for good.
            Ok(()) if self.run.as_ref().is_some_and(|it| it.machine.vm.shutdown().is_some()) => {
                self.keep_disk("reboot", &format!("{reason}, and shut down as it booted")).await
            }
            Ok(()) => {
                self.engine.metrics.lost("reboot");
                ControlFlow::Continue(())
            }
            Err(error) => {
                self.keep_disk("reboot", &format!("{reason} and did not come up; {error}")).await
            }
        }
    }

    fn withdraw_vm(&self, fate: String) {
        if let Some(live) = self.sandbox.live.write().take() {
            let _ = live.fate.set(format!("sandbox {} {fate}", self.sandbox.record().id));
        }
        self.run.iter().for_each(|run| run.machine.vm.jailed.kill());
    }

    async fn stop_vm(&mut self) {
        if let Some(run) = self.run.take() {
            (self.stopped, self.save_at) = (Some(run.stop().await), Instant::now());
        }
    }

    /// With nobody waiting for it.
    pub async fn try_saving_stopped_slot(&mut self) {
        self.save_at = Instant::now() + SAVE_RETRY_DELAY;
        if let Err(error) = self.save_stopped_slot().await {
            tracing::error!("its disk stays in its slot for now: {error}");
        }
    }

    /// Makes the disk that its lost VM has left, if there is one, its own last snapshot.
    pub async fn save_stopped_slot(&mut self) -> Result<(), Error> {
        if self.stopped.is_none() {
            return Ok(());
        }
        let (saved, mut record) = (self.snapshot_of_stopped_slot().await?, self.copy_of_record());
        record.base =
            Some(Base { snapshot: saved.snapshot.id.clone(), is_own: true, is_mapped: false });
        let paused = record.paused.as_mut().context("it is not paused")?;
        (paused.keep, paused.is_unsaved) = (Keep::Disk, false);
        self.commit(record).await?;
        self.discard_stopped_slot();
        self.engine.note_named();
        tracing::info!(snapshot = saved.snapshot.id, "saved the disk of its lost VM");
        Ok(())
    }

    /// Its row must no longer need it.
    pub fn discard_stopped_slot(&mut self) {
        self.stopped.take().into_iter().for_each(|slot| slot.discard());
    }

    async fn snapshot_of_stopped_slot(&self) -> Result<Saved, Error> {
        let (engine, record) = (&self.engine, self.sandbox.record());
        let folder = self.stopped.as_ref().context("it has no slot")?.folder().await?;
        let written = disk_left_in(&record.hypervisor, &folder).map_err(anyhow::Error::from)?;
        let template = engine.open_template(&record.build_id, Need::Readable).await?;
        let source = Source {
            build: record.build_id.clone(),
            template: template.clone(),
            parent: engine.base_of(&record).await?,
            written,
            paths: DISK_PATHS,
            memory: None::<MemorySource<GuestRam>>,
        };
        let (snapshot_store, _turn) =
            (engine.snapshot_stores.of(&record.team)?, engine.admission.turn_to_save().await);
        let saved = spawn_blocking(move || Draft::read(snapshot_store, source)?.commit()).await;
        let snapshot = saved.map_err(anyhow::Error::from)?.context("saving its lost VM's disk")?;
        engine.hold_snapshot(&record.team, &snapshot).await?;
        crash_point("salvage");
        Ok(Saved { snapshot, build_id: record.build_id.clone(), template, image: None })
    }
}
