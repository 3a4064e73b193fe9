//! What a sandbox's task does only in a cluster. A move is a pause, one write that changes the
//! row's node, and a resume on that node.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandboxd_artifacts::Need;
use sandboxd_common::{Error, Result};
use sandboxd_store::{Base, Cause, Keep, SandboxRecord};
use tokio::time::Instant;

use super::Task;
use crate::handle::Reply;
use crate::policy::{Action, Event};

const RESUME_RETRY_DELAY: Duration = Duration::from_secs(3);

impl Task {
    pub(super) async fn move_to(&mut self, node: &str, reply: Reply) -> ControlFlow<()> {
        self.sandbox.is_moving.store(true, Ordering::SeqCst);
        if let Err(error) = self.prepare_move().await {
            self.sandbox.is_moving.store(false, Ordering::SeqCst);
            drop(reply.send(Err(error)));
            return ControlFlow::Continue(());
        }
        // Nobody knows whether a write that failed was made, so the task ends either way. If the
        // row is still this node's, the node gives it a new task.
        let handed_over = self.services.store.hand_over(&self.sandbox.record(), node).await;
        self.unregister();
        tracing::info!(node, succeeded = handed_over.is_ok(), "handed over");
        drop(reply.send(handed_over.map_err(Error::from)));
        ControlFlow::Break(())
    }

    /// Pauses it if it runs, and makes its row and its snapshot ready for another node.
    async fn prepare_move(&mut self) -> Result<()> {
        self.refuse_while_frozen("it can't move")?;
        if let Action::Pause(keep, cause) = self.decide(Event::Move) {
            if !self.services.membership.is_draining() {
                return Err(Error::Conflict("it runs, and only a drain moves it then".into()));
            }
            self.pause_for_caller(keep, cause).await?;
        } else if self.stopped.is_some() {
            self.save_stopped_disk().await?;
        } else if self.is_row_unsure {
            self.commit(self.draft(), "saving its state").await?;
        }
        let (record, artifacts) = (self.sandbox.record(), self.services.artifacts.clone());
        let is_here =
            |base: &Base| artifacts.local.snapshots.get(&record.team, &base.snapshot).is_ok();
        let publish = async {
            let snapshot = self.own_snapshot(Need::Readable).await?;
            self.kills.unless_killed(artifacts.replication.publish(&snapshot)).await
        };
        if record.base.as_ref().is_some_and(is_here)
            && let Err(error) = publish.await
        {
            tracing::warn!("readying its snapshot for another node: {error}");
        }
        Ok(())
    }

    pub(super) async fn resume_after_move(&mut self) {
        match self.resume(Keep::Memory, 0).await {
            Ok(()) => return,
            Err(Error::Busy(_)) if self.services.membership.has_peers() => {
                self.services.membership.request_move(&self.sandbox.record().id);
            }
            Err(error) => tracing::warn!("resuming after a move: {error}"),
        }
        self.retry.at = Instant::now() + RESUME_RETRY_DELAY;
    }

    /// Does nothing while the node has no lease, since another node may be taking the sandbox over.
    pub(super) async fn wait_for_lease(&mut self) -> ControlFlow<()> {
        let services = self.services.clone();
        tokio::select! {
            () = services.membership.lease_regained() => {}
            _ = services.tasks.stopping() => return self.detach(),
        }
        self.unpause().await;
        ControlFlow::Continue(())
    }

    /// Goes back to its last snapshot that reached the bucket. This is for a sandbox whose latest
    /// one was only on a node that the operator has removed.
    pub(super) async fn fall_back_to_durable(&mut self, gone: Error) -> Result<()> {
        let record = self.draft();
        let found = self.services.store.last_durable(&record.id).await?;
        let Some((snapshot, keep, build_id)) = found.and_then(|it| {
            let keep = if it.machine.is_some() { Keep::Memory } else { Keep::Disk };
            Some((it.id, keep, it.snapshot_of?.1))
        }) else {
            return Err(gone);
        };
        tracing::warn!("it goes back to its last durable snapshot, because {gone}");
        let mut record = SandboxRecord { build_id, base: Some(Base::own(snapshot)), ..record };
        record.paused.iter_mut().for_each(|paused| {
            (paused.cause, paused.keep) = (Cause::Crash, keep);
            paused.fault = Some(gone.to_string());
        });
        self.commit(record, "saving the change").await
    }
}
