//! The task that owns a sandbox. It takes one request or event at a time, and only a kill cuts in.
//!
//! Each step from one state to another makes one call to [`Task::commit`]. A crash or a failure
//! before that call leaves the sandbox as it was.

mod backoff;
mod disk_copy;
mod disk_reader;
mod end;
mod frozen;
mod history;
mod input;
mod kills;
mod loss;
mod moves;
mod pause;
mod requests;
mod rest;
mod resume;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use sandboxd_admission::{Admission, Reservation};
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{Membership, Metrics, Result, Stop, Tasks, catch_panic};
use sandboxd_events::{Metered, Recorder, with_asker};
use sandboxd_store::{SandboxRecord, Store};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use self::backoff::Backoff;
use self::disk_copy::Reader;
pub use self::disk_reader::DiskReader;
use self::frozen::Frozen;
use self::input::Input;
use self::kills::{Kill, Kills};
use crate::driver::{Driver, StoppedVm, Vm};
use crate::handle::{Asked, Request, Sandbox};
use crate::policy::{Action, Event, decide};
use crate::registry::{OwnershipGuard, Registry};

const PANIC_RETRY_DELAY: Duration = Duration::from_secs(10);
const PANIC_DELAY: Duration = Duration::from_millis(500);

/// The parts of the daemon that sandboxes' tasks use.
#[derive(Debug)]
pub struct Services {
    pub store: Store,
    pub registry: Arc<Registry>,
    pub admission: Arc<Admission>,
    pub artifacts: Arc<Artifacts>,
    pub driver: Arc<dyn Driver>,
    pub membership: Arc<dyn Membership>,
    pub metrics: Arc<Metrics>,
    pub events: Arc<Recorder>,
    pub tasks: Tasks,
}

/// What a sandbox has on this node when its task begins.
#[derive(Debug, Default)]
pub struct Resources {
    pub vm: Option<Box<dyn Vm>>,
    pub stopped: Option<Box<dyn StoppedVm>>,
    pub reservation: Option<Reservation>,
    /// Whether it has just been created.
    pub is_new: bool,
}

struct Task {
    services: Arc<Services>,
    sandbox: Arc<Sandbox>,
    requests: mpsc::Receiver<Asked<Request>>,
    kills: Kills,
    vm: Option<Box<dyn Vm>>,
    frozen: Option<Frozen>,
    /// A VM in which its files are being read while it is paused.
    reader: Option<Box<Reader>>,
    /// The disk of its lost VM, until that is in a snapshot, and when to try saving it next.
    stopped: Option<Box<dyn StoppedVm>>,
    save_retry: Backoff,
    /// Held while it runs, and also while it is paused for idleness, so that it can always resume.
    reservation: Option<Reservation>,
    /// Whether a write that seemed to fail may have changed its row. The task then writes its own
    /// state again until that succeeds.
    is_row_unsure: bool,
    /// The disks that its row may refer to while it is unsure.
    unsure_disks: Vec<Box<dyn StoppedVm>>,
    /// When to try again, after a pause at its timeout or a resume on its arrival has failed.
    retry: Backoff,
    /// The event that it has last failed to act on. Only the first of such failures is logged.
    failed_event: Option<Event>,
    /// How many requests were waiting when its deadline was seen to have passed. They came in time,
    /// so they go first. None came in time if the deadline had passed when the task began.
    timely_requests: Option<usize>,
    /// How many requests go before the next checkpoint, so that a stream of steps can't starve them.
    requests_before_steps: usize,
    /// The snapshots of its history, once this task has added to that.
    checkpoints: Option<Vec<String>>,
    metered: Option<Metered>,
    _ownership: OwnershipGuard,
}

impl Services {
    /// Starts the task of a sandbox whose row is in the database, and adds it to the registry.
    pub fn spawn_task(
        self: &Arc<Self>,
        ownership: OwnershipGuard,
        mut record: SandboxRecord,
        Resources { mut vm, stopped, reservation, is_new }: Resources,
    ) -> Arc<Sandbox> {
        let (team, mut metered) = (self.events.team_name(&record.team), None);
        let span = tracing::info_span!(parent: None, "sandbox", id = record.id, team = &*team);
        self.events.meter(&mut metered, &record);
        record.spec.env.clear();
        let frozen = vm.take_if(|_| record.is_frozen()).map(|vm| Frozen { vm, disk: None });
        let (sandbox, requests, kills) = Sandbox::new(record);
        let (kills, cut_in) = Kills::new(kills, self.store.clone(), sandbox.clone());
        let task = Task {
            services: self.clone(),
            sandbox: sandbox.clone(),
            requests,
            kills,
            vm,
            frozen,
            reader: None,
            stopped,
            save_retry: Backoff::new(),
            reservation,
            is_row_unsure: false,
            unsure_disks: Vec::new(),
            retry: Backoff::new(),
            failed_event: None,
            timely_requests: Some(0),
            requests_before_steps: 0,
            checkpoints: None,
            metered,
            _ownership: ownership,
        };
        task.publish_guest();
        if is_new {
            task.note_start();
        }
        self.registry.add(sandbox.clone());
        self.tasks.spawn(task.run(cut_in).instrument(span));
        sandbox
    }
}

impl Task {
    async fn run(mut self, mut cut_in: mpsc::Receiver<Kill>) {
        Box::pin(self.find_last_checkpoint()).await;
        loop {
            // The handlers are boxed, so that a sandbox that only waits takes little memory.
            let step = async {
                let input = self.next_input().await;
                Box::pin(self.handle(input)).await
            };
            let done = tokio::select! {
                biased;
                Some(kill) = cut_in.recv() => Err(kill),
                done = catch_panic(step) => Ok(done),
            };
            let done = match done {
                Ok(done) => done,
                Err(kill) => Box::pin(catch_panic(self.finish_kill(kill))).await,
            };
            match done {
                Ok(ControlFlow::Continue(())) => {}
                Err(_) if !self.requests.is_closed() => Box::pin(self.recover_from_panic()).await,
                _ => break,
            }
        }
        self.requests.close();
        let _ = self.sandbox.task_ended.set(());
    }

    async fn handle(&mut self, input: Input) -> ControlFlow<()> {
        match input {
            Input::Kill(reply) => return self.kill(reply).await,
            Input::Request((request, by)) => return with_asker(by, self.answer(request)).await,
            Input::Event(event, cause, reason) => return self.react(event, cause, &reason).await,
            Input::StepsEnded => self.record_steps().await,
            Input::OverlayLarge => self.replace_idle_vmm().await,
            Input::LeaseLapsed => return self.wait_for_lease().await,
            Input::RowUnsure => {
                self.is_row_unsure = self.commit(self.draft(), "saving its state").await.is_err();
            }
            Input::Unused => return self.rest(),
            Input::ReaderFinished => self.reader = None,
            Input::RoomMade => {}
            Input::FrozenUnsettled => self.settle_frozen().await,
            Input::VmMayBePaused => self.unpause().await,
            Input::DiskUnsaved => self.try_saving_stopped_disk().await,
        }
        ControlFlow::Continue(())
    }

    /// Acts on an event that no caller is waiting for.
    async fn react(&mut self, event: Event, cause: &'static str, reason: &str) -> ControlFlow<()> {
        let action = self.decide(event);
        // A sandbox that has a browser open is not paused for idleness, so that needs no save.
        if matches!(action, Action::Detach | Action::Pause(..) | Action::ReplaceVmm)
            && event != Event::Idle
            && let Err(error) = self.save_browser().await
        {
            tracing::warn!("its browser goes back to the state that was last saved: {error}");
        }
        if event == Event::Stop(Stop::PauseSandboxes) && self.frozen.is_some() {
            self.give_up_frozen(reason).await;
            self.try_saving_stopped_disk().await;
        }
        let done = match action {
            Action::End => return self.end(cause, reason).await,
            Action::Detach => return self.detach(),
            Action::KeepDisk => return self.keep_disk(cause, reason).await,
            Action::Reboot => {
                self.services.events.updated(&self.sandbox.record(), "reboot");
                return self.reboot(reason).await;
            }
            Action::ReplaceVmm => self.replace_vmm().await,
            Action::HoldTimeout => self.hold_timeout().await,
            Action::ReleaseTimeout => self.release_timeout().await,
            Action::Pause(keep, cause) => self.pause_unasked(keep, cause).await,
            Action::PauseForOwner(keep) => self.pause_for_owner(keep).await,
            Action::Resume => {
                self.resume_after_move().await;
                Ok(())
            }
            Action::Nothing | Action::Refuse | Action::HandOver => Ok(()),
        };
        if let Err(error) = done {
            if self.failed_event.replace(event) != Some(event) {
                tracing::error!("it stays as it is for now, although {reason}: {error}");
            }
            if matches!(event, Event::Deadline | Event::Ready) {
                self.retry.note_failure(&error, &self.services.admission);
            }
        }
        if let Event::Stop(_) = event { self.detach() } else { ControlFlow::Continue(()) }
    }

    /// A step was cut short, so its VM and its row are put back to the state that it last
    /// published.
    async fn recover_from_panic(&mut self) {
        tracing::error!("its task has panicked, and goes on from its last state");
        self.sandbox.is_moving.store(false, Ordering::SeqCst);
        self.is_row_unsure = true;
        self.vm.take_if(|_| self.sandbox.record().paused.is_some());
        self.reservation.take_if(|_| self.sandbox.record().seems_paused() && self.frozen.is_none());
        self.unpause().await;
        self.publish_guest();
        // The same event may come again at once.
        self.retry.at = Instant::now() + PANIC_RETRY_DELAY;
        sleep(PANIC_DELAY).await;
    }

    fn decide(&self, event: Event) -> Action {
        decide(&self.sandbox.record(), event)
    }

    /// A copy of its record, to change and then commit.
    fn draft(&self) -> SandboxRecord {
        SandboxRecord::clone(&self.sandbox.record())
    }

    /// Writes a new state to the database, and then publishes it. Only after this may a change be
    /// acknowledged. `doing` names the step in an error.
    async fn commit(&mut self, record: SandboxRecord, doing: &'static str) -> Result<()> {
        let store = &self.services.store;
        let written = match self.is_row_unsure
            || record.spec.metadata != self.sandbox.record().spec.metadata
        {
            true => store.update_sandbox_and_metadata(&record).await,
            false => store.update_sandbox(&record).await,
        };
        // A write that is refused leaves the row as sure or as unsure as it was.
        self.is_row_unsure =
            written.as_ref().is_err_and(|error| self.is_row_unsure || error.is_unavailable());
        written.context(doing)?;
        self.publish(record);
        self.unsure_disks.drain(..).for_each(|disk| disk.discard());
        Ok(())
    }

    fn publish(&mut self, record: SandboxRecord) {
        let old = std::mem::replace(&mut *self.sandbox.record.write(), record.into());
        let new = self.sandbox.record();
        self.services.events.changed(&old, &new);
        self.services.events.meter(&mut self.metered, &new);
        if (old.end_at, &old.paused) != (new.end_at, &new.paused) {
            (self.retry, self.failed_event) = (Backoff::new(), None);
        }
        if (&old.base, &old.build_id) != (&new.base, &new.build_id) {
            self.release_base(&old);
            self.services.artifacts.references_changed();
        }
    }

    /// Tells garbage collection that the sandbox may no longer need this record's snapshot.
    fn release_base(&self, record: &SandboxRecord) {
        if let Some(base) = &record.base {
            self.services.artifacts.release_snapshot(&record.team, &base.snapshot);
        }
    }

    /// Lets traffic reach its VM, if it has one.
    fn publish_guest(&self) {
        *self.sandbox.guest.write() = self.vm.as_ref().and_then(|vm| vm.guest());
    }

    /// Makes new traffic wait for the outcome of the step that is under way.
    fn withdraw_guest(&self) {
        *self.sandbox.guest.write() = None;
    }

    async fn unpause(&mut self) {
        if let Some(vm) = &mut self.vm {
            vm.unpause().await;
        }
    }

    async fn save_browser(&mut self) -> Result<()> {
        match self.sandbox.guest() {
            Some(guest) => self.kills.unless_killed(guest.browser.save()).await,
            None => Ok(()),
        }
    }

    /// Takes the sandbox out of the registry. Whoever has queued a request learns that it came too
    /// late.
    fn unregister(&mut self) {
        self.services.registry.remove(&self.sandbox.record().id);
        self.withdraw_guest();
        (self.reader, self.metered) = (None, None);
        self.requests.close();
        self.kills.queue.close();
        while self.requests.try_recv().is_ok() || self.kills.queue.try_recv().is_ok() {}
    }
}
