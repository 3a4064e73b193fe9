//! Waits for the next thing that a sandbox's task must do. The order of the branches is their
//! priority.

use std::future::pending;
use std::time::Duration;

use futures_util::future::OptionFuture;
use sandboxd_store::{SandboxRecord, now};
use tokio::time::{Instant, sleep, sleep_until};

use super::Task;
use super::rest::LINGER;
use crate::driver::Observation;
use crate::handle::{Asked, Reply, Request};
use crate::policy::{Action, Event, deadline, decide};

/// A deadline is a time of day, and the host's clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const REWRITE_DELAY: Duration = Duration::from_millis(500);

pub enum Input {
    Kill(Asked<Reply>),
    Request(Asked<Request>),
    /// With the cause for the metrics, and the reason for the log and the sandbox's owner.
    Event(Event, &'static str, String),
    StepsEnded,
    OverlayLarge,
    /// The node's lease has lapsed, so its VMs are frozen.
    LeaseLapsed,
    RowUnsure,
    VmMayBePaused,
    DiskUnsaved,
    FrozenUnsettled,
    ReaderFinished,
    /// A step that lacked room on the disk is due again.
    RoomMade,
    /// It is paused, and has had no request for a while.
    Unused,
}

impl Input {
    fn event(event: Event, cause: &'static str, reason: &str) -> Self {
        Self::Event(event, cause, reason.into())
    }

    fn deadline(record: &SandboxRecord) -> Self {
        if record.seems_paused() && deadline(record) != Some(record.end_at) {
            Self::event(Event::Deadline, "retention", "it was paused for longer than its retention")
        } else {
            Self::event(Event::Deadline, "timeout", "its timeout passed")
        }
    }
}

impl From<Observation> for Input {
    fn from(observation: Observation) -> Self {
        match observation {
            Observation::Lost(cause, reason) => Self::Event(Event::Lost, cause, reason),
            Observation::Rebooted => Self::event(Event::Reboot, "reboot", "its guest rebooted"),
            Observation::MayBePaused => Self::VmMayBePaused,
            Observation::OverlayFull => {
                Self::event(Event::OverlayFull, "overlay", "its overlay is full")
            }
            Observation::OverlayLarge => Self::OverlayLarge,
            Observation::Idle => Self::event(Event::Idle, "idle", "it was idle"),
        }
    }
}

impl Task {
    pub(super) async fn next_input(&mut self) -> Input {
        let (record, retry_at) = (self.sandbox.record(), self.retry.at);
        let (save_at, may_rest) = (self.save_retry.at, self.may_rest());
        let admission = &self.services.admission;
        let (membership, tasks) = (&self.services.membership, &self.services.tasks);
        if self.vm.is_none() && record.paused.is_none() {
            let reason = match membership.has_peers() && self.stopped.is_none() {
                true => "it was lost with the node that ran it",
                false => "its VMM ended while the daemon was not running, as in a power cut",
            };
            return Input::event(Event::Lost, "lost", reason);
        }

        if self.must_settle_frozen() {
            return Input::FrozenUnsettled;
        }

        let is_due = retry_at <= Instant::now() && deadline(&record).is_some_and(|at| at <= now());
        self.timely_requests = is_due.then(|| self.timely_requests.unwrap_or(self.requests.len()));
        if let Some(count @ 1..) = &mut self.timely_requests
            && let Ok(request) = self.requests.try_recv()
        {
            *count -= 1;
            return Input::Request(request);
        }

        self.requests_before_steps = self.requests_before_steps.min(self.requests.len());
        let due = async {
            // A timer fires only at the next tick, so a stream of requests could keep this waiting.
            if !is_due {
                sleep_until(retry_at).await;
                wait_for_deadline(&record).await;
            }
        };
        let ready = async {
            tasks.serving().await;
            if Instant::now() < retry_at {
                sleep_until(retry_at).await;
            }
        };
        let has_arrived =
            decide(&record, Event::Arrival) == Action::Resume && !membership.is_draining();
        let watch = OptionFuture::from(self.vm.as_mut().map(|vm| vm.watch(&record)));
        let reader = OptionFuture::from(self.reader.as_mut().map(|it| Box::pin(it.finished())));
        tokio::select! {
            biased;
            () = membership.lease_lapsed() => Input::LeaseLapsed,
            Some(reply) = self.kills.queue.recv() => Input::Kill(reply),
            Some(observation) = watch => observation.into(),
            () = due => Input::deadline(&record),
            stop = tasks.stopping() => {
                Input::event(Event::Stop(stop), "shutdown", "the daemon was stopped")
            }
            () = self.sandbox.steps.any(), if self.requests_before_steps == 0 => Input::StepsEnded,
            () = Box::pin(ready), if decide(&record, Event::Ready) != Action::Nothing => {
                Input::event(Event::Ready, "start", "the daemon has started")
            }
            Some(()) = reader => Input::ReaderFinished,
            Some(request) = self.requests.recv() => {
                self.requests_before_steps = self.requests_before_steps.saturating_sub(1);
                Input::Request(request)
            }
            () = sleep_until(retry_at), if has_arrived => {
                Input::event(Event::Arrival, "move", "it has come from another node")
            }
            () = sleep_until(save_at), if self.stopped.is_some() => Input::DiskUnsaved,
            () = Box::pin(self.retry.room_made(admission)) => Input::RoomMade,
            () = Box::pin(self.save_retry.room_made(admission)) => Input::RoomMade,
            () = sleep(REWRITE_DELAY), if self.is_row_unsure => Input::RowUnsure,
            () = sleep(LINGER), if may_rest => Input::Unused,
        }
    }
}

async fn wait_for_deadline(record: &SandboxRecord) {
    let Some(deadline) = deadline(record) else {
        return pending().await;
    };
    while now() < deadline {
        sleep(now().duration_until(deadline).unsigned_abs().min(LONGEST_SLEEP)).await;
    }
}
