//! Answers the requests that come through a sandbox's handle.

use std::ops::ControlFlow;
use std::sync::Arc;

use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result};
use sandboxd_machine::Guest;
use sandboxd_store::Keep;

use super::Task;
use super::pause::FLUSH_TIMEOUT;
use crate::driver::{AfterSave, Save};
use crate::handle::{Connect, Deadline, EditSpec, Pause, Request};
use crate::policy::{Action, Event};

impl Task {
    /// A caller may have gone, so a reply that doesn't arrive is no failure.
    pub(super) async fn answer(&mut self, request: Request) -> ControlFlow<()> {
        match request {
            Request::MoveTo(node, reply) => return self.move_to(&node, reply).await,
            Request::SetDeadline(to, reply) => drop(reply.send(self.set_deadline(to).await)),
            Request::EditSpec(edit, reply) => drop(reply.send(self.edit_spec(edit).await)),
            Request::Pause(pause, reply) => drop(reply.send(self.pause_as_asked(pause).await)),
            Request::Connect(connect, reply) => drop(reply.send(self.connect(connect).await)),
            Request::Reach(reply) if reply.is_closed() => {}
            Request::Reach(reply) => drop(reply.send(self.reach().await)),
            Request::CopyDisk(reply) => drop(reply.send(self.disk_copy().await)),
            Request::Suspend(reply) => drop(reply.send(self.suspend().await)),
            Request::Snapshot(keep, reply) => {
                let taken = self.snapshot(keep).await;
                let note = |_: &_| self.services.events.checkpointed(&self.sandbox.record(), keep);
                drop(reply.send(taken.inspect(note)))
            }
            Request::SnapshotFiles(reply) => drop(reply.send(self.save_or_open(Keep::Disk).await)),
            Request::StartHistory(reply) => drop(reply.send(self.start_history().await)),
            Request::DeleteHistory(reply) => drop(reply.send(self.delete_history().await)),
            Request::RollBack(to, reply) => {
                let done = self.roll_back(to).await;
                drop(reply.send(done.inspect(|()| self.note_update("rollback"))))
            }
            Request::Resize(shape, reply) => {
                let done = self.resize(shape).await;
                drop(reply.send(done.inspect(|()| self.note_update("size"))))
            }
            Request::Flush(reply) => drop(reply.send(Ok(()))),
        }
        ControlFlow::Continue(())
    }

    fn note_update(&self, change: &str) {
        self.services.events.updated(&self.sandbox.record(), change);
    }

    async fn set_deadline(&mut self, deadline: Deadline) -> Result<()> {
        match self.decide(Event::SetTimeout) {
            Action::Refuse => return Err(self.paused_error().await),
            Action::Resume => self.resume(Keep::Memory, 0).await?,
            _ => {}
        }
        let mut record = self.draft();
        record.end_at = match deadline {
            Deadline::Exactly(time) => time,
            Deadline::AtLeast(time) => record.end_at.max(time),
        };
        self.commit(record, "saving the change").await
    }

    async fn edit_spec(&mut self, edit: EditSpec) -> Result<()> {
        let (old, mut record) = (self.sandbox.record(), self.draft());
        edit(&mut record.spec)?;
        if record.spec.network != old.spec.network {
            self.refuse_while_frozen("its network can't change")?;
        }
        self.commit(record, "saving the change").await?;
        match self.vm.as_mut().or(self.frozen.as_mut().map(|frozen| &mut frozen.vm)) {
            Some(vm) => {
                let new = self.sandbox.record();
                self.kills.unless_killed(vm.reconfigure(&old.spec, &new)).await
            }
            None => Ok(()),
        }
    }

    async fn pause_as_asked(&mut self, Pause { keep, needs_healthy_guest }: Pause) -> Result<()> {
        let record = self.sandbox.record();
        match self.decide(Event::Pause(keep)) {
            Action::Pause(keep, cause) => {
                self.services.admission.check_snapshot_quota(&record.team).await?;
                match self.pause_for_caller(keep, cause).await {
                    Err(Error::Unresponsive(why)) if !needs_healthy_guest => {
                        self.pause(Save::CrashConsistent, cause, Some(why)).await
                    }
                    other => other,
                }
            }
            Action::PauseForOwner(keep) => self.pause_for_owner(keep).await,
            _ => Err(Error::Conflict(format!("sandbox {} is already paused", record.id))),
        }
    }

    async fn suspend(&mut self) -> Result<()> {
        self.reader = None;
        match self.decide(Event::Pause(Keep::Memory)) {
            Action::Pause(keep, cause) => {
                if let Err(error) = self.save_browser().await {
                    tracing::warn!(
                        "its browser goes back to the state that was last saved: {error}"
                    );
                }
                self.pause_unasked(keep, cause).await
            }
            Action::PauseForOwner(keep) => self.pause_for_owner(keep).await,
            _ => Ok(()),
        }
    }

    async fn connect(&mut self, connect: Connect) -> Result<bool> {
        let Connect { timeout_seconds, own_timeout, keep } = connect;
        let seemed_paused = self.sandbox.record().seems_paused();
        if self.decide(Event::Connect) == Action::Resume {
            let own = if own_timeout { self.seconds_after_resume() } else { 0 };
            let keep = if seemed_paused { keep } else { Keep::Memory };
            match self.resume(keep, timeout_seconds.max(own)).await {
                Err(gone @ Error::Gone(_)) => {
                    self.fall_back_to_durable(gone).await?;
                    self.resume(keep, timeout_seconds.max(own)).await?;
                }
                other => other?,
            }
        }
        if !seemed_paused {
            let time = self.services.admission.deadline(timeout_seconds)?;
            self.set_deadline(Deadline::AtLeast(time)).await?;
        }
        Ok(seemed_paused)
    }

    async fn reach(&mut self) -> Result<Arc<Guest>> {
        if self.decide(Event::Traffic) == Action::Resume {
            self.resume(Keep::Memory, self.seconds_after_resume()).await?;
        }
        match self.sandbox.guest() {
            Some(guest) => Ok(guest),
            None => Err(self.paused_error().await),
        }
    }

    async fn snapshot(&mut self, keep: Keep) -> Result<OpenSnapshot> {
        let record = self.sandbox.record();
        if let Some(paused) = record.paused.as_ref().filter(|paused| paused.keep != keep) {
            if record.seems_paused() {
                let has = if paused.keep == Keep::Disk { "without" } else { "with" };
                return Err(Error::Conflict(format!(
                    "sandbox {} was paused {has} its memory; connect to it first",
                    record.id
                )));
            }
            self.resume(Keep::Memory, 0).await?;
        }
        self.save_browser().await?;
        self.save_or_open(keep).await
    }

    async fn save_or_open(&mut self, keep: Keep) -> Result<OpenSnapshot> {
        let save = Save::Quiesced(keep, FLUSH_TIMEOUT);
        match &mut self.vm {
            Some(vm) => {
                let record = self.sandbox.record();
                self.kills.unless_killed(vm.save(&record, save, AfterSave::Run)).await
            }
            None => self.own_snapshot(Need::to_start(keep)).await,
        }
    }

    /// E2B reports a paused sandbox as not found wherever a running one is needed.
    async fn paused_error(&self) -> Error {
        let id = &self.sandbox.record().id;
        Error::NotFound(self.services.registry.explain_missing(None, id).await)
    }
}
