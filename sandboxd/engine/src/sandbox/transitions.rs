//! The steps from one state of a sandbox to another. Each has one commit, before which a crash or
//! a failure leaves the sandbox as it was.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use sandboxd_store::{Base, Cause, Keep, Paused, PausedTimeout, Unavailable, now};
use tokio::time::timeout;

use super::save::{Then, What};
use super::task::Task;
use super::{Reply, Run};
use crate::Error;
use crate::cluster::Need;
use crate::crash_point::crash_point;
use crate::metrics::Stopwatch;
use crate::seed::{Saved, Seed, Way};

const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Each has what ended the last VM, if that was a fault.
#[derive(Clone, Copy, Debug)]
pub enum Restart<'a> {
    /// A resume or a rollback, with the timeout for a sandbox that seemed paused.
    Asked(u32, Option<&'a str>),
    /// It seems to run all along, so this gives it no point to go back to if it had none.
    Unasked(Option<&'a str>),
}

impl Task {
    pub async fn pause(
        &mut self,
        what: What,
        cause: Cause,
        fault: Option<String>,
    ) -> Result<(), Error> {
        let mut record = self.copy_of_record();
        let run = self.run.as_mut().context("it has no VM")?;
        // From here on, traffic waits for the outcome.
        let live = self.sandbox.live.write().take();
        let is_wanted = cause == Cause::Idle
            && (live
                .as_ref()
                .is_some_and(|live| Arc::strong_count(live) > 1 || live.browser.desk().is_open())
                || !run.has_been_quiet());
        if is_wanted {
            *self.sandbox.live.write() = live;
            return Ok(());
        }
        let paused = async {
            let saved = run.save(&self.engine, &record, what, Then::StayStopped).await?;
            let keep = if let What::Settled(keep, _) = what { keep } else { Keep::Disk };
            record.base =
                Some(Base { snapshot: saved.snapshot.id.clone(), is_own: true, is_mapped: false });
            record.mark_paused(cause, keep, fault);
            if let Err(error) = self.sandbox.write_row(&self.engine.store, &record).await {
                run.carry_on(&self.engine).await;
                return Err(error.context("recording the pause").into());
            }
            Ok::<_, Error>(saved)
        };
        let saved = paused.await.inspect_err(|_| *self.sandbox.live.write() = live)?;
        crash_point("record");
        *self.sandbox.record.write() = Arc::new(record);
        self.run = None;
        self.reservation.take_if(|_| cause != Cause::Idle);
        self.engine.note_named();
        tracing::info!(?cause, snapshot = saved.snapshot.id, "paused");
        Ok(())
    }

    /// Nobody is there to be told no. So if the guest's memory can't be had, its disk is saved.
    pub async fn pause_unasked(&mut self, keep: Keep, cause: Cause) -> Result<(), Error> {
        match self.pause(What::Settled(keep, Duration::MAX), cause, None).await {
            Err(error) if cause == Cause::Idle => Err(error),
            Err(Error::Unsupported(why)) => {
                self.pause(What::Settled(Keep::Disk, Duration::MAX), cause, Some(why)).await
            }
            Err(Error::Unresponsive(why)) => self.pause(What::BareDisk, cause, Some(why)).await,
            other => other,
        }
    }

    pub async fn own(&mut self, keep: Keep) -> Result<(), Error> {
        let paused = self.sandbox.record().paused.clone().context("it is not paused")?;
        if keep == Keep::Disk && paused.keep == Keep::Memory && paused.cause != Cause::Crash {
            // Its memory must go, and what is only there must reach the disk first.
            self.resume(Keep::Memory, 0).await?;
            return self.pause(What::Settled(keep, Duration::MAX), Cause::Owner, None).await;
        }
        self.relabel(paused.fault).await
    }

    async fn relabel(&mut self, fault: Option<String>) -> Result<(), Error> {
        let mut record = self.copy_of_record();
        record.paused = record.paused.map(|paused| Paused {
            at: now(),
            // Traffic must not resume one that has lost anything.
            cause: if paused.cause == Cause::Crash { Cause::Crash } else { Cause::Owner },
            fault,
            timeout: PausedTimeout::Off,
            ..paused
        });
        self.commit(record).await?;
        self.reservation = None;
        Ok(())
    }

    /// It gets the time that it had left when the last daemon stopped.
    pub async fn release_timeout(&mut self) -> Result<(), Error> {
        let mut record = self.copy_of_record();
        let paused = record.paused.as_mut().context("it is not paused")?;
        record.end_at = now() + paused.at.duration_until(record.end_at);
        paused.timeout = PausedTimeout::Running;
        self.commit(record).await
    }

    /// The other way round, for a daemon that stops again before it has been used.
    pub async fn hold_timeout(&mut self) -> Result<(), Error> {
        let mut record = self.copy_of_record();
        let paused = record.paused.as_mut().context("it is not paused")?;
        record.end_at = paused.at + now().duration_until(record.end_at);
        paused.timeout = PausedTimeout::Held;
        self.commit(record).await
    }

    /// A new VMM has a new overlay. Open streams end, as they do in a pause. A guest whose memory
    /// can't be saved is paused with its disk, since it would damage that if it ran on.
    pub async fn replace_vmm(&mut self) -> Result<(), Error> {
        let (record, what) = (self.sandbox.record(), What::Settled(Keep::Memory, Duration::MAX));
        let run = self.run.as_mut().context("it has no VM")?;
        let live = self.sandbox.live.write().take();
        let saved = run.save(&self.engine, &record, what, Then::StayStopped).await;
        let replaced = async { self.restart(saved?, Keep::Memory, Restart::Unasked(None)).await };
        let Err(error) = replaced.await else {
            return Ok(());
        };
        self.carry_on().await;
        *self.sandbox.live.write() = live;
        let paused = match error {
            Error::Unsupported(_) | Error::Unresponsive(_) => {
                self.pause_unasked(Keep::Memory, Cause::Crash).await
            }
            other => Err(other),
        };
        self.run.iter_mut().for_each(Run::postpone_overlay_check);
        paused
    }

    /// The timeout is for a sandbox that seemed paused.
    pub async fn resume(&mut self, keep: Keep, timeout_seconds: u32) -> Result<(), Error> {
        let record = self.sandbox.record();
        // A boot that is asked for by name runs no start command, which may be the very fault.
        let paused = record.paused.as_ref().filter(|_| keep == Keep::Memory);
        let fault = paused.and_then(|paused| paused.fault.as_deref());
        let resumed = async {
            let saved = self.saved(Need::of(keep)).await?;
            self.restart(saved, keep, Restart::Asked(timeout_seconds, fault)).await
        };
        let resumed = resumed.await;
        // It can no longer pass for running, and its owner needs the time to get at its files.
        if let Err(Error::Conflict(refusal) | Error::Gone(refusal)) = &resumed
            && !record.seems_paused()
        {
            let is_idle = record.paused.as_ref().is_some_and(|it| it.cause == Cause::Idle);
            let what = if is_idle { "idle" } else { "moved" };
            self.relabel(Some(format!("it was {what}; {refusal}"))).await?;
        }
        resumed
    }

    pub async fn roll_back(&mut self, saved: Saved, keep: Keep) -> Result<(), Error> {
        self.restart(saved, keep, Restart::Asked(self.woken_seconds(), None)).await
    }

    /// A VM that it has runs on until the new one has answered.
    pub async fn restart(
        &mut self,
        saved: Saved,
        keep: Keep,
        why: Restart<'_>,
    ) -> Result<(), Error> {
        let (timeout_seconds, fault, is_own) = match why {
            Restart::Asked(seconds, fault) => (seconds, fault, true),
            Restart::Unasked(fault) => (0, fault, self.sandbox.record().has_own_snapshot()),
        };
        let (engine, mut record, mut watch) =
            (self.engine.clone(), self.copy_of_record(), Stopwatch::start());
        engine.deadline(timeout_seconds)?;
        let reservation = match self.reservation {
            None => Some(engine.reserve(&record.team, record.memory_mib).await?),
            Some(_) => None,
        };
        let seed =
            Seed::Snapshot(saved, if keep == Keep::Memory { Way::Private } else { Way::Boot });
        let started = engine.start(&seed, &mut record, fault, &mut watch).await?;
        crash_point("resume");
        let asked = engine.deadline(timeout_seconds)?;
        match record.paused.as_ref().map(|paused| (paused.cause, paused.at)) {
            None | Some((Cause::Idle | Cause::Move, _)) => {}
            Some(_) if record.paused_timeout() == PausedTimeout::Running => {
                record.end_at = asked.max(record.end_at)
            }
            // Its timeout stood still while it was paused.
            Some((cause, at))
                if cause == Cause::Shutdown || record.paused_timeout() == PausedTimeout::Held =>
            {
                record.end_at = asked.max(now() + at.duration_until(record.end_at))
            }
            Some(_) => record.end_at = asked,
        }
        record.paused = None;
        record.base = record.base.map(|base| Base { is_own, ..base });
        self.commit(record).await?;
        watch.lap("record");
        engine.metrics.started(started.kind, &watch);
        tracing::info!(
            kind = started.kind,
            pid = started.machine.vm.jailed.pid(),
            millis = watch.millis(),
            "resumed"
        );
        let replaced = self.run.replace(Run::new(started.machine, started.egress));
        self.reservation = self.reservation.take().or(reservation);
        self.publish_vm();
        drop(replaced);
        self.discard_stopped_slot();
        engine.note_named();
        Ok(())
    }

    /// The snapshot that a paused sandbox is in.
    pub async fn saved(&mut self, need: Need) -> Result<Saved, Error> {
        self.save_stopped_slot().await?;
        let record = self.sandbox.record();
        // With `Keep::Memory`, it has been saying that it goes back to its last pause.
        if record.paused.as_ref().is_some_and(|it| it.is_unsaved && it.keep == Keep::Disk) {
            return Err(Error::Unavailable(format!(
                "the disk of sandbox {} is on the node that ran it; try again when that is back",
                record.id
            )));
        }
        let base = record.base.as_ref().context("its row names no snapshot")?;
        Ok(self.engine.saved(&record.team, &base.snapshot, &record.build_id, need).await?)
    }

    pub fn leave(&mut self) -> ControlFlow<()> {
        self.sandbox.is_left.store(true, Ordering::SeqCst);
        if let Some(run) = self.run.take() {
            run.machine.vm.jailed.abandon();
        }
        ControlFlow::Break(())
    }

    /// A kill that can't be committed changes nothing, unless the write may yet have been made.
    pub async fn kill(&mut self, reply: Reply) -> ControlFlow<()> {
        let reason = "it was killed";
        let recorded = self.record_end(reason).await;
        let (is_recorded, is_unsure) =
            (recorded.is_ok(), recorded.as_ref().is_err_and(|error| error.is::<Unavailable>()));
        let answer = recorded.map_err(|error| error.context("recording the kill").into());
        if !is_recorded && !is_unsure {
            drop(reply.send(answer));
            return ControlFlow::Continue(());
        }
        self.remove("kill", reason);
        drop(reply.send(answer));
        self.finish_ending(reason, is_recorded).await
    }

    /// The VM goes whether or not that can be recorded at once.
    pub async fn end(&mut self, cause: &'static str, reason: &str) -> ControlFlow<()> {
        let is_recorded = self.record_end(reason).await.is_ok();
        self.remove(cause, reason);
        self.finish_ending(reason, is_recorded).await
    }

    async fn record_end(&self, reason: &str) -> anyhow::Result<()> {
        let (engine, record) = (&self.engine, self.sandbox.record());
        match engine.store.end_sandbox(&record, reason).await {
            Err(_) if engine.node.is_none() && engine.ballast.release_some().await => {
                engine.store.end_sandbox(&record, reason).await
            }
            recorded => recorded,
        }
    }

    /// The row goes first, so that whoever misses the sandbox finds the reason. A client whose
    /// stream breaks asks at once, so the link goes last.
    fn remove(&mut self, cause: &'static str, reason: &str) {
        self.engine.sandboxes.write().remove(&self.sandbox.record().id);
        *self.sandbox.live.write() = None;
        self.refuse_orders();
        (self.run, self.reservation) = (None, None);
        self.discard_stopped_slot();
        self.engine.metrics.ended(cause);
        tracing::info!(cause, "ended: {reason}");
    }

    async fn finish_ending(&self, reason: &str, mut is_recorded: bool) -> ControlFlow<()> {
        // On a full disk, cleaning this very slot may be what makes room.
        while !is_recorded && timeout(RECORD_RETRY_DELAY, self.engine.stopping()).await.is_err() {
            let recorded = self.engine.store.end_sandbox(&self.sandbox.record(), reason).await;
            is_recorded =
                recorded.inspect_err(|it| tracing::error!("recording the end: {it:#}")).is_ok();
        }
        if self.sandbox.record().base.is_some() {
            self.engine.snapshot_stores.released.notify_one();
        }
        ControlFlow::Break(())
    }
}
