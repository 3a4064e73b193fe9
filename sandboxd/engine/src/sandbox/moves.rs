//! What a sandbox's task does only in a cluster.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandboxd_store::{Base, Cause, Keep, SandboxRecord};

use super::Reply;
use super::policy::{Event, Move};
use super::save::{ASKED_TIMEOUT, What};
use super::task::Task;
use crate::Error;
use crate::cluster::Need;

const RETRY_DELAY: Duration = Duration::from_secs(3);

impl Task {
    pub async fn move_to(&mut self, node: &str, reply: Reply) -> ControlFlow<()> {
        self.sandbox.is_moving.store(true, Ordering::SeqCst);
        if let Err(error) = self.pack().await {
            self.sandbox.is_moving.store(false, Ordering::SeqCst);
            drop(reply.send(Err(error)));
            return ControlFlow::Continue(());
        }
        let record = self.sandbox.record();
        // Nobody knows whether a write that failed was made, so the task ends either way. If the
        // row is still this node's, a new one takes it up.
        let handed_over = self.engine.store.hand_over(&record, node).await;
        self.engine.sandboxes.write().remove(&record.id);
        self.refuse_orders();
        tracing::info!(node, succeeded = handed_over.is_ok(), "handed over");
        drop(reply.send(handed_over.map_err(Error::from)));
        ControlFlow::Break(())
    }

    /// Pauses it if it runs, and makes its row and its snapshot ready for another node.
    async fn pack(&mut self) -> Result<(), Error> {
        if let Move::Pause(keep, cause) = self.decide(Event::Move) {
            if !self.engine.node().members.is_draining() {
                return Err(Error::Conflict("it runs, and only a drain moves it then".into()));
            }
            self.engine.admission.check_disk()?;
            self.save_browser().await?;
            self.pause(What::Settled(keep, ASKED_TIMEOUT), cause, None).await?;
        } else if self.stopped.is_some() {
            self.save_stopped_slot().await?;
        } else if self.sandbox.is_row_unsure.load(Ordering::SeqCst) {
            self.commit(self.copy_of_record()).await?;
        }
        let record = self.sandbox.record();
        let engine = self.engine.clone();
        if engine.has_snapshot(&record)
            && let Err(error) =
                async { Ok::<_, Error>(engine.offer(&self.saved(Need::Readable).await?).await?) }
                    .await
        {
            tracing::warn!("readying its snapshot for another node: {error}");
        }
        Ok(())
    }

    /// Resumes it after a move, and says how long to wait before trying that again.
    pub async fn arrive(&mut self) -> Duration {
        match self.resume(Keep::Memory, 0).await {
            Ok(()) => return Duration::ZERO,
            Err(Error::Busy(_)) if self.engine.node.is_some() => {
                let (engine, sandbox) = (self.engine.clone(), self.sandbox.clone());
                self.engine.until_stopped(async move {
                    tokio::time::sleep(RETRY_DELAY / 2).await;
                    if sandbox.record().paused.is_some() {
                        let _ = engine.move_away(&sandbox).await;
                    }
                });
            }
            Err(error) => tracing::warn!("resuming after a move: {error}"),
        }
        RETRY_DELAY
    }

    pub async fn wait_for_lease(&mut self) -> ControlFlow<()> {
        let engine = self.engine.clone();
        tokio::select! {
            () = engine.node().members.regained() => {}
            _ = engine.stopping() => return self.leave(),
        }
        self.carry_on().await;
        ControlFlow::Continue(())
    }

    /// For one whose last snapshot was lost with a node that the operator has given up.
    pub async fn go_back_to_durable(&mut self, gone: Error) -> Result<(), Error> {
        let record = self.copy_of_record();
        let found = self.engine.store.last_durable(&record.id).await?;
        let Some((snapshot, keep, build_id)) = found.and_then(|it| {
            let keep = if it.machine.is_some() { Keep::Memory } else { Keep::Disk };
            Some((it.id, keep, it.snapshot_of?.1))
        }) else {
            return Err(gone);
        };
        tracing::warn!("it goes back to its last durable snapshot, because {gone}");
        let base = Some(Base { snapshot, is_own: true, is_mapped: false });
        let mut record = SandboxRecord { build_id, base, ..record };
        record.paused.iter_mut().for_each(|paused| {
            (paused.cause, paused.keep) = (Cause::Crash, keep);
            paused.fault = Some(gone.to_string());
        });
        self.commit(record).await
    }
}
