//! The steps from one state of a sandbox to another. Each has one commit, before which a crash or
//! a failure leaves the sandbox as it was.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use sandboxd_store::{Base, Cause, Keep, Paused, SandboxRecord, now};
use tokio::time::timeout;

use super::Run;
use super::save::{Then, What};
use super::task::Task;
use crate::Error;
use crate::cluster::Need;
use crate::crash_point::crash_point;
use crate::metrics::Stopwatch;
use crate::seed::{Saved, Seed, Way};

const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);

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
            && (live.as_ref().is_some_and(|live| {
                Arc::strong_count(live) > 1 || live.browser.desk().is_seated()
            }) || !run.has_been_quiet());
        if is_wanted {
            *self.sandbox.live.write() = live;
            return Ok(());
        }
        let paused = async {
            let saved = run.save(&self.engine, &record, what, Then::StayStopped).await?;
            let keep = if let What::Settled(keep, _) = what { keep } else { Keep::Disk };
            record.base =
                Some(Base { snapshot: saved.snapshot.id.clone(), is_own: true, is_mapped: false });
            record.paused = Some(Paused { at: now(), cause, keep, fault });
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
        if keep == Keep::Disk {
            // Its memory must go, and what is only there must reach the disk first.
            self.resume(Keep::Memory, 0).await?;
            return self.pause(What::Settled(keep, Duration::MAX), Cause::Owner, None).await;
        }
        self.relabel(None).await
    }

    async fn relabel(&mut self, fault: Option<String>) -> Result<(), Error> {
        let paused = Some(Paused { at: now(), cause: Cause::Owner, keep: Keep::Memory, fault });
        self.commit(SandboxRecord { paused, ..self.copy_of_record() }).await?;
        self.reservation = None;
        Ok(())
    }

    /// The timeout is for a sandbox that seemed paused.
    pub async fn resume(&mut self, keep: Keep, timeout_seconds: u32) -> Result<(), Error> {
        let record = self.sandbox.record();
        let resumed =
            async { self.restart(self.saved(Need::of(keep)).await?, keep, timeout_seconds).await }
                .await;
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
        self.restart(saved, keep, self.woken_seconds()).await
    }

    /// A VM that it has runs on until the new one has answered.
    async fn restart(
        &mut self,
        saved: Saved,
        keep: Keep,
        timeout_seconds: u32,
    ) -> Result<(), Error> {
        let (engine, mut record, mut watch) =
            (self.engine.clone(), self.copy_of_record(), Stopwatch::start());
        engine.deadline(timeout_seconds)?;
        let reservation = match self.reservation {
            None => Some(engine.reserve(&record.team, record.memory_mib).await?),
            Some(_) => None,
        };
        let seed =
            Seed::Snapshot(saved, if keep == Keep::Memory { Way::Private } else { Way::Boot });
        let started = engine.start(&seed, &mut record, &mut watch).await?;
        crash_point("resume");
        let asked = engine.deadline(timeout_seconds)?;
        match record.paused.as_ref().map(|paused| (paused.cause, paused.at)) {
            None | Some((Cause::Idle | Cause::Move, _)) => {}
            // Its timeout stood still while it was paused.
            Some((Cause::Shutdown, at)) => {
                record.end_at = asked.max(now() + at.duration_until(record.end_at))
            }
            Some(_) => record.end_at = asked,
        }
        record.paused = None;
        record.base = record.base.map(|base| Base { is_own: true, ..base });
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
        engine.note_named();
        Ok(())
    }

    /// The snapshot that a paused sandbox is in.
    pub async fn saved(&self, need: Need) -> Result<Saved, Error> {
        let record = self.sandbox.record();
        let base = record.base.as_ref().context("its row names no snapshot")?;
        Ok(self.engine.saved(&record.team, &base.snapshot, &record.build_id, need).await?)
    }

    pub async fn fall_back(&mut self, reason: &str) -> ControlFlow<()> {
        let mut record = self.copy_of_record();
        record.paused = Some(Paused {
            at: now(),
            cause: Cause::Crash,
            keep: Keep::Memory,
            fault: Some(reason.into()),
        });
        // If the row stays as it is, the next start comes to the same conclusion.
        if let Err(error) = self.sandbox.write_row(&self.engine.store, &record).await {
            tracing::error!("recording the loss of its VM: {error:#}");
        }
        *self.sandbox.record.write() = Arc::new(record);
        *self.sandbox.live.write() = None;
        (self.run, self.reservation) = (None, None);
        tracing::warn!("paused at its last snapshot: {reason}");
        ControlFlow::Continue(())
    }

    pub fn leave(&mut self) -> ControlFlow<()> {
        self.sandbox.is_left.store(true, Ordering::SeqCst);
        if let Some(run) = self.run.take() {
            run.machine.vm.jailed.abandon();
        }
        ControlFlow::Break(())
    }

    /// `acknowledge` is called once the sandbox is gone.
    pub async fn end(
        &mut self,
        cause: &'static str,
        reason: &str,
        acknowledge: impl FnOnce(),
    ) -> ControlFlow<()> {
        // The row goes first, so that whoever misses the sandbox finds the reason. A client whose
        // stream breaks asks at once, so the link goes last.
        let (engine, record) = (self.engine.clone(), self.sandbox.record());
        let mut recorded = engine.store.end_sandbox(&record, reason).await;
        engine.sandboxes.write().remove(&record.id);
        *self.sandbox.live.write() = None;
        self.refuse_orders();
        (self.run, self.reservation) = (None, None);

        engine.metrics.ended(cause);
        match cause {
            "crash" | "hang" | "lost" => tracing::warn!(cause, "ended: {reason}"),
            _ => tracing::info!(cause, "ended: {reason}"),
        }
        acknowledge();
        // On a full disk, cleaning this very slot may be what makes room.
        while let Err(error) = recorded {
            tracing::error!("recording the end: {error:#}");
            if timeout(RECORD_RETRY_DELAY, engine.stopping()).await.is_ok() {
                break;
            }
            recorded = engine.store.end_sandbox(&record, reason).await;
        }
        if record.base.is_some() {
            engine.shelves.released.notify_one();
        }
        ControlFlow::Break(())
    }
}
