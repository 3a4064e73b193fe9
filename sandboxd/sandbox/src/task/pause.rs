//! Pauses a sandbox, and changes why and for how long a paused one stays so.

use std::time::Duration;

use anyhow::Context;
use sandboxd_common::{Error, Result, crash_point};
use sandboxd_store::{Base, Cause, Keep, Paused, PausedTimeout, now};

use super::Task;
use crate::driver::{AfterSave, Save};

/// How long a guest gets to flush its disk while a caller waits. E2B's clients wait twice as long.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);

impl Task {
    /// A pause that fails if anything can't be saved, since there is a caller to tell.
    pub(super) async fn pause_for_caller(&mut self, keep: Keep, cause: Cause) -> Result<()> {
        self.services.admission.check_disk()?;
        self.save_browser().await?;
        self.pause(Save::Quiesced(keep, FLUSH_TIMEOUT), cause, None).await
    }

    /// A pause that no caller waits for. If the guest's memory can't be saved, it is frozen, or
    /// else only its disk is saved.
    pub(super) async fn pause_unasked(&mut self, keep: Keep, cause: Cause) -> Result<()> {
        match self.pause(Save::Quiesced(keep, Duration::MAX), cause, None).await {
            Err(error) if cause == Cause::Idle => Err(error),
            Err(Error::Unsupported(why)) if cause == Cause::Owner && keep == Keep::Memory => {
                self.freeze(&why).await
            }
            Err(Error::Unsupported(why)) => {
                self.pause(Save::Quiesced(Keep::Disk, Duration::MAX), cause, Some(why)).await
            }
            Err(Error::Unresponsive(why)) => {
                self.pause(Save::CrashConsistent, cause, Some(why)).await
            }
            other => other,
        }
    }

    pub(super) async fn pause(
        &mut self,
        save: Save,
        cause: Cause,
        fault: Option<String>,
    ) -> Result<()> {
        self.withdraw_guest();
        let paused = self.save_and_commit(save, cause, fault).await;
        self.publish_guest();
        paused
    }

    async fn save_and_commit(
        &mut self,
        save: Save,
        cause: Cause,
        fault: Option<String>,
    ) -> Result<()> {
        let mut record = self.draft();
        let vm = self.vm.as_mut().context("it has no VM")?;
        // A request may have come since it was found idle.
        if cause == Cause::Idle && !vm.is_idle() {
            return Ok(());
        }
        let saving = vm.save(&record, save, AfterSave::StayPaused);
        let snapshot = self.kills.unless_killed(saving).await?;
        record.base = Some(Base::own(snapshot.id().into()));
        record.mark_paused(cause, save.keep(), fault);
        if let Err(error) = self.commit(record, "recording the pause").await {
            self.unpause().await;
            return Err(error);
        }
        crash_point("record");
        self.vm = None;
        self.reservation.take_if(|_| cause != Cause::Idle);
        tracing::info!(?cause, snapshot = snapshot.id(), "paused");
        Ok(())
    }

    /// Turns a pause that the daemon made, as for idleness, into one that its owner asked for.
    pub(super) async fn pause_for_owner(&mut self, keep: Keep) -> Result<()> {
        let paused = self.sandbox.record().paused.clone().context("it is not paused")?;
        if keep == Keep::Disk && paused.keep == Keep::Memory && paused.cause != Cause::Crash {
            // Its memory must go, and the files that are only there must reach the disk first.
            self.resume(Keep::Memory, 0).await?;
            return self.pause(Save::Quiesced(keep, Duration::MAX), Cause::Owner, None).await;
        }
        self.show_as_paused(paused.fault).await
    }

    /// Makes the API report a paused sandbox as paused, and stops its timeout.
    pub(super) async fn show_as_paused(&mut self, fault: Option<String>) -> Result<()> {
        let mut record = self.draft();
        record.paused = record.paused.map(|paused| Paused {
            at: now(),
            // Traffic must not resume a sandbox that has lost anything.
            cause: if paused.cause == Cause::Crash { Cause::Crash } else { Cause::Owner },
            fault,
            timeout: PausedTimeout::Off,
            ..paused
        });
        self.commit(record, "saving the change").await?;
        self.reservation = None;
        Ok(())
    }

    /// Starts its timeout again, with the time that it had left when the last daemon stopped.
    pub(super) async fn release_timeout(&mut self) -> Result<()> {
        let mut record = self.draft();
        let paused = record.paused.as_mut().context("it is not paused")?;
        record.end_at = now() + paused.at.duration_until(record.end_at);
        paused.timeout = PausedTimeout::Running;
        self.commit(record, "starting its timeout").await
    }

    /// Makes its timeout stand still, because the daemon is stopping.
    pub(super) async fn hold_timeout(&mut self) -> Result<()> {
        let mut record = self.draft();
        let paused = record.paused.as_mut().context("it is not paused")?;
        record.end_at = paused.at + now().duration_until(record.end_at);
        paused.timeout = PausedTimeout::Held;
        self.commit(record, "stopping its timeout").await
    }
}
