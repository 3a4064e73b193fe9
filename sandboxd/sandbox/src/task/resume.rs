//! Gives a sandbox a new VM from a snapshot: a resume, a rollback, a resize or a change of VMM.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use sandboxd_admission::Reservation;
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result, Stopwatch, crash_point};
use sandboxd_snapshot::Shape;
use sandboxd_store::{Base, Cause, Keep, PausedTimeout, SandboxRecord, now};

use super::Task;
use super::pause::FLUSH_TIMEOUT;
use crate::driver::{AfterSave, RestoreMode, Save, StartSource};
use crate::handle::RollBack;

/// As on E2B, a sandbox that traffic has resumed gets at least this long.
const LEAST_SECONDS_AFTER_RESUME: u32 = 300;

/// Why a sandbox gets a new VM. `fault` is what ended the last one, if its owner did not.
#[derive(Clone, Copy, Debug)]
pub enum Restart<'a> {
    /// A resume or a rollback. The timeout is for a sandbox that the API reported as paused.
    Asked { timeout_seconds: u32, fault: Option<&'a str> },
    /// The API reports it as running throughout. So the snapshot counts as a point to go back to
    /// only if the sandbox had such a point before.
    Unasked { fault: Option<&'a str> },
}

impl Task {
    pub(super) async fn resume(&mut self, keep: Keep, timeout_seconds: u32) -> Result<()> {
        if self.frozen.is_some() && keep == Keep::Memory {
            return self.thaw(timeout_seconds).await;
        }
        let record = self.sandbox.record();
        // A boot that the owner asks for runs no start command, since that may be the very fault.
        let paused = record.paused.as_ref().filter(|_| keep == Keep::Memory);
        let fault = paused.and_then(|paused| paused.fault.as_deref());
        let resumed = async {
            let snapshot = self.own_snapshot(Need::to_start(keep)).await?;
            self.restart(snapshot, keep, Restart::Asked { timeout_seconds, fault }).await
        };
        let resumed = resumed.await;
        // It can no longer pass for running, and its owner needs time to get at its files.
        if let Err(Error::Conflict(refusal) | Error::Gone(refusal)) = &resumed
            && !record.seems_paused()
        {
            let what = if record.pause_cause() == Some(Cause::Idle) { "idle" } else { "moved" };
            self.show_as_paused(Some(format!("it was {what}; {refusal}"))).await?;
        }
        resumed
    }

    pub(super) async fn roll_back(&mut self, to: RollBack) -> Result<()> {
        let why = Restart::Asked { timeout_seconds: self.seconds_after_resume(), fault: None };
        self.restart(to.snapshot.clone(), to.keep, why).await?;
        self.record_rollback(to).await;
        Ok(())
    }

    /// Boots its files in another size. After a failure it runs on, or is paused again.
    pub(super) async fn resize(&mut self, shape: Shape) -> Result<()> {
        let record = self.sandbox.record();
        // The last writes of a paused guest may be only in its memory.
        if self.vm.is_none() {
            self.resume(Keep::Memory, self.seconds_after_resume()).await?;
        }
        let resized = self.boot_in(shape).await;
        // Otherwise its timeout would end a sandbox whose owner takes it to be paused.
        if resized.is_err() && record.seems_paused() && !self.sandbox.is_killed.load(SeqCst) {
            self.pause_unasked(Keep::Memory, Cause::Owner).await?;
        }
        resized
    }

    async fn boot_in(&mut self, shape: Shape) -> Result<()> {
        self.save_browser().await?;
        self.withdraw_guest();
        let resize = async {
            let (record, save) = (self.sandbox.record(), Save::Quiesced(Keep::Disk, FLUSH_TIMEOUT));
            let vm = self.vm.as_mut().context("it has no VM")?;
            let saving = vm.save(&record, save, AfterSave::StayPaused);
            let saved = self.kills.unless_killed(saving).await?;
            let resized = self.services.artifacts.resized(&record.team, saved, shape).await?;
            let why = Restart::Unasked { fault: Some("it was resized") };
            self.restart(resized, Keep::Disk, why).await
        };
        let resized = resize.await;
        if resized.is_err() {
            self.unpause().await;
            self.publish_guest();
        }
        resized
    }

    /// Moves the guest to a new VMM, which has a new overlay. Open streams end, as in a pause. A
    /// guest whose memory can't be saved is paused with its disk, which it would damage otherwise.
    pub(super) async fn replace_vmm(&mut self) -> Result<()> {
        match self.try_replacing_vmm().await {
            Err(Error::Unsupported(_) | Error::Unresponsive(_)) => {
                self.pause_unasked(Keep::Memory, Cause::Crash).await
            }
            other => other,
        }
    }

    /// Does the same only if no client can notice. After a failure, the guest runs on.
    pub(super) async fn replace_idle_vmm(&mut self) {
        self.withdraw_guest();
        if !self.vm.as_mut().is_some_and(|vm| vm.is_idle()) {
            self.publish_guest();
        } else if let Err(error) = self.try_replacing_vmm().await {
            tracing::warn!("giving it a new overlay: {error}");
        }
    }

    async fn try_replacing_vmm(&mut self) -> Result<()> {
        self.withdraw_guest();
        let replace = async {
            let (record, save) =
                (self.sandbox.record(), Save::Quiesced(Keep::Memory, Duration::MAX));
            let vm = self.vm.as_mut().context("it has no VM")?;
            let saving = vm.save(&record, save, AfterSave::StayPaused);
            let snapshot = self.kills.unless_killed(saving).await?;
            self.restart(snapshot, Keep::Memory, Restart::Unasked { fault: None }).await
        };
        let replaced = replace.await;
        if replaced.is_err() {
            self.unpause().await;
            self.publish_guest();
        }
        replaced
    }

    /// Starts a VM from `snapshot`. Any VM that it has runs on until the new one is committed.
    pub(super) async fn restart(
        &mut self,
        snapshot: OpenSnapshot,
        keep: Keep,
        why: Restart<'_>,
    ) -> Result<()> {
        let (services, mut record, mut watch) =
            (self.services.clone(), self.draft(), Stopwatch::start());
        let (timeout_seconds, fault, is_own) = match why {
            Restart::Asked { timeout_seconds, fault } => (timeout_seconds, fault, true),
            Restart::Unasked { fault } => (0, fault, record.has_own_snapshot()),
        };
        services.admission.deadline(timeout_seconds)?;
        self.reader = None;
        let Shape { cpus, memory_mib, .. } = snapshot.template.manifest.shape;
        (record.cpus, record.memory_mib) = (cpus, memory_mib);
        let size = (&record).into();
        let mut reservation = match &self.reservation {
            None => Some(services.admission.admit(&record.team, Some(&record.id), size).await?),
            Some(old) if old.size() == size => None,
            Some(old) => Some(services.admission.admit_instead(old, &record.id, size).await?),
        };
        let mode = if keep == Keep::Memory { RestoreMode::Private } else { RestoreMode::Boot };
        let source = StartSource::Snapshot(snapshot, mode);
        record.spec.env = services.store.variables(&record.id).await?.context("it has ended")?;
        let starting = services.driver.start(&source, &mut record, fault, &mut watch);
        let started = self.kills.unless_killed(starting).await?;
        record.spec.env.clear();
        crash_point("resume");
        record.end_at = end_after_resume(&record, services.admission.deadline(timeout_seconds)?);
        record.paused = None;
        record.base = record.base.map(|base| Base { is_own, ..base });
        if let Err(error) = self.commit(record, "saving the change").await {
            // The row may now refer to the new VM, and to no snapshot that the sandbox could go
            // back to. If this daemon dies before it has put that right, this disk is all that is
            // left.
            if self.is_row_unsure && !is_own {
                self.unsure_disks.push(started.vm.stop().await);
            }
            return Err(error);
        }
        reservation.iter_mut().for_each(Reservation::mark_recorded);
        watch.lap("record");
        services.metrics.started(started.kind, &watch);
        tracing::info!(kind = started.kind, pid = started.pid, millis = watch.millis(), "resumed");

        let replaced = self.vm.replace(started.vm);
        self.reservation = reservation.or(self.reservation.take());
        self.publish_guest();
        drop((replaced, self.frozen.take()));
        self.discard_stopped_disk();
        Ok(())
    }

    /// Opens the snapshot that the paused sandbox is in.
    pub(super) async fn own_snapshot(&mut self, need: Need) -> Result<OpenSnapshot> {
        if let Some(disk) = self.frozen.as_ref().and_then(|frozen| frozen.disk.clone()) {
            return Ok(disk);
        }
        self.save_stopped_disk().await?;
        let record = self.sandbox.record();
        // With `Keep::Memory`, its owner has been told that it goes back to its last pause.
        if record.paused.as_ref().is_some_and(|it| it.is_unsaved && it.keep == Keep::Disk) {
            return Err(Error::Unavailable(format!(
                "the disk of sandbox {} is on the node that ran it; try again when that is back",
                record.id
            )));
        }
        let base = record.base.as_ref().context("its row names no snapshot")?;
        let replication = &self.services.artifacts.replication;
        let open = replication.open_snapshot(&record.team, &base.snapshot, &record.build_id, need);
        self.kills.unless_killed(open).await
    }

    /// The timeout of a sandbox that is resumed by something that names none. It is 0 for one that
    /// was paused when the daemon stopped, since that one gets the time that it had left.
    pub(super) fn seconds_after_resume(&self) -> u32 {
        let record = self.sandbox.record();
        if record.pause_cause() == Some(Cause::Shutdown) {
            return 0;
        }
        let seconds = record.spec.timeout_seconds.max(LEAST_SECONDS_AFTER_RESUME);
        seconds.min(self.services.admission.limits.max_timeout_seconds)
    }
}

/// When a sandbox ends that is resumed with the deadline `asked`.
fn end_after_resume(record: &SandboxRecord, asked: Timestamp) -> Timestamp {
    let Some(paused) = record.paused.as_ref().filter(|_| record.seems_paused()) else {
        return record.end_at;
    };
    match (paused.timeout, paused.cause) {
        (PausedTimeout::Running, _) => asked.max(record.end_at),
        // Its timeout stood still while it was paused.
        (PausedTimeout::Held, _) | (_, Cause::Shutdown) => {
            asked.max(now() + paused.at.duration_until(record.end_at))
        }
        (PausedTimeout::Off, _) => asked,
    }
}
