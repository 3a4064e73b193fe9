//! Takes a checkpoint after each step of a sandbox that keeps a history, and thins the old ones.

use std::sync::{Arc, Weak};

use anyhow::Context;
use sandboxd_api::StepKind;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Result, crash_point};
use sandboxd_machine::Guest;
use sandboxd_snapshot::Isolation;
use sandboxd_store::{Checkpoint, Keep, StepDetails, StepRecord};
use tokio::task::spawn_blocking;

use super::Task;
use super::pause::FLUSH_TIMEOUT;
use crate::driver::Save;
use crate::handle::RollBack;
use crate::policy::{Action, Event};
use crate::steps::Hold;
use crate::thinning::{Budget, thin};

impl Task {
    pub(super) async fn start_history(&mut self) -> Result<()> {
        if self.sandbox.record().spec.history {
            return Ok(());
        }
        if self.vm.is_none() && self.decide(Event::SetTimeout) != Action::Resume {
            let id = &self.sandbox.record().id;
            return Err(Error::Conflict(format!("sandbox {id} is paused; connect to it first")));
        } else if self.vm.is_none() {
            self.resume(Keep::Memory, 0).await?;
        }
        let mut record = self.draft();
        record.spec.history = true;
        self.commit(record, "saving the change").await?;
        self.note_start();
        Ok(())
    }

    /// Adds the step with which a history begins.
    pub(super) fn note_start(&self) {
        self.sandbox
            .note_step(StepDetails::new(StepKind::Start, String::new()), self.current_guest());
    }

    pub(super) async fn delete_history(&mut self) -> Result<()> {
        let mut record = self.draft();
        self.services.store.delete_steps(&record).await.context("deleting its history")?;
        self.release_history();
        record.spec.history = false;
        self.commit(record, "saving the change").await
    }

    /// Tells garbage collection that its checkpoints may no longer be needed.
    pub(super) fn release_history(&self) {
        let record = self.sandbox.record();
        if !record.spec.history {
            return;
        }
        let artifacts = &self.services.artifacts;
        match &self.checkpoints {
            Some(ids) => ids.iter().for_each(|id| artifacts.release_snapshot(&record.team, id)),
            None => artifacts.release_snapshots_of(&record.team),
        }
        artifacts.references_changed();
    }

    /// Steps that have ended at about the same time share one checkpoint.
    pub(super) async fn record_steps(&mut self) {
        // No request that waits now can have come after a step that is not among these.
        self.requests_before_steps = self.requests.len();
        let mut steps = self.sandbox.steps.take();
        // A step that a pause or a rollback has cut off says nothing about the guest that runs now.
        steps.retain(|step| step.guest.ptr_eq(&self.current_guest()));
        let (mut details, mut holds): (Vec<_>, Vec<_>) =
            steps.into_iter().map(|step| (step.details, step.hold)).unzip();
        let Some(hold) = holds.pop().filter(|_| self.sandbox.record().spec.history) else {
            return;
        };
        drop(holds);
        let (mut keep, mut error) = (Keep::Memory, None);
        // Some of a container's processes can't be saved. No step may begin before its files are.
        let is_container = Isolation::of(&self.sandbox.record().hypervisor) == Isolation::Container;
        let second = is_container.then(|| self.sandbox.steps.hold());
        let mut taken = self.checkpoint(keep, hold).await;
        if let Err(Error::Unsupported(why)) = &taken
            && let Some(hold) = second
        {
            (keep, error) = (Keep::Disk, Some(why.clone()));
            taken = self.checkpoint(keep, hold).await;
        }
        crash_point("checkpoint");
        let error = taken.as_ref().err().map(public_message).or(error);
        details.iter_mut().for_each(|it| (it.keep, it.error) = (keep, error.clone()));
        self.append_steps(details, taken).await;
    }

    async fn checkpoint(&mut self, keep: Keep, hold: Hold) -> Result<OpenSnapshot> {
        self.services.admission.check_disk()?;
        self.save_browser().await?;
        let (record, save) = (self.sandbox.record(), Save::Quiesced(keep, FLUSH_TIMEOUT));
        let vm = self.vm.as_mut().context("it has no VM")?;
        self.kills.unless_killed(vm.checkpoint(&record, save, hold)).await
    }

    pub(super) async fn record_rollback(&mut self, to: RollBack) {
        let details =
            StepDetails { parent: to.step, ..StepDetails::new(StepKind::Rollback, to.description) };
        match to.keep {
            // It is in the very state that the snapshot has.
            Keep::Memory if self.sandbox.record().spec.history => {
                self.append_steps(vec![details], Ok(to.snapshot)).await
            }
            _ => self.sandbox.note_step(details, self.current_guest()),
        }
    }

    /// Without this, an adopted VM's next checkpoint would store all of its state again.
    pub(super) async fn find_last_checkpoint(&mut self) {
        let record = self.sandbox.record();
        if let Some(vm) = self.vm.as_mut().filter(|_| record.spec.history)
            && let Ok(steps) = self.services.store.steps_to_thin(&record.id).await
        {
            let own = steps.into_iter().filter(|step| step.details.lease == record.lease);
            own.filter_map(|step| step.checkpoint)
                .next_back()
                .inspect(|it| vm.set_last_checkpoint(&it.snapshot_id));
        }
    }

    fn current_guest(&self) -> Weak<Guest> {
        self.sandbox.guest().as_ref().map(Arc::downgrade).unwrap_or_default()
    }

    /// What the steps did has been done, so a failure here goes only to the log.
    async fn append_steps(&mut self, details: Vec<StepDetails>, taken: Result<OpenSnapshot>) {
        if let Err(error) = self.try_appending_steps(details, taken).await {
            tracing::error!("recording a step of its history: {error}");
        }
    }

    async fn try_appending_steps(
        &mut self,
        details: Vec<StepDetails>,
        taken: Result<OpenSnapshot>,
    ) -> Result<()> {
        let (services, record) = (self.services.clone(), self.sandbox.record());
        let (mut checkpoint, mut files) = (None, Default::default());
        if let Ok(OpenSnapshot { snapshot, template, .. }) = taken.clone() {
            checkpoint =
                Some(Checkpoint { snapshot_id: snapshot.id.clone(), build_id: template.id() });
            // A damaged snapshot can be booted, and is then a checkpoint all the same.
            files = spawn_blocking(move || snapshot.file_sizes()).await?.unwrap_or_default();
        }
        let mut steps = services.store.steps_to_thin(&record.id).await?;
        let earlier = steps.len();
        for details in details {
            let last = steps.last().map(|step| step.number);
            let details = StepDetails {
                parent: details.parent.or(last),
                lease: record.lease.clone(),
                files: files.clone(),
                ..details
            };
            let number = last.map_or(0, |last| last + 1);
            steps.push(StepRecord { number, checkpoint: checkpoint.clone(), details });
        }

        let all = steps.iter().filter_map(|step| step.checkpoint.as_ref());
        self.checkpoints = Some(all.map(|it| it.snapshot_id.clone()).collect());

        let limits = &services.admission.limits;
        let mut checkpoints = limits.history_checkpoints.get().into();
        // Its own history must not keep a sandbox from being saved. Once is enough for one shortage,
        // which may not be its fault.
        if let Err(Error::OverQuota(_) | Error::DiskFull(_)) = taken
            && steps[..earlier].last().is_some_and(|step| step.checkpoint.is_some())
        {
            checkpoints = (steps.len() / 2).max(2).min(checkpoints);
        }
        let thinned =
            thin(steps.clone(), Budget { checkpoints, bytes: u64::from(limits.history_mib) << 20 });
        let (mut changed, mut released) = (steps.split_off(earlier), Vec::new());
        for mut step in thinned {
            released.extend(step.checkpoint.take());
            step.details.files.clear();
            changed.push(step);
        }
        services.store.put_steps(&record, &changed).await?;
        self.vm
            .as_mut()
            .zip(checkpoint)
            .into_iter()
            .for_each(|(vm, it)| vm.set_last_checkpoint(&it.snapshot_id));
        services.artifacts.references_changed();
        released
            .iter()
            .for_each(|it| services.artifacts.release_snapshot(&record.team, &it.snapshot_id));
        Ok(())
    }
}

/// An internal error may name the operator's paths.
fn public_message(error: &Error) -> String {
    if let Error::Internal(_) = error {
        tracing::warn!("taking a checkpoint: {error}");
        return "the checkpoint failed; the daemon's log says why".into();
    }
    error.to_string()
}
