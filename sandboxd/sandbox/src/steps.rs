//! The steps that have ended and still wait for their checkpoint.
//!
//! A client learns that its step has ended without waiting for the checkpoint. Its next step waits
//! instead, so a checkpoint that is taken while an agent thinks costs the agent no time.

use std::sync::Weak;

use parking_lot::Mutex;
use sandboxd_machine::Guest;
use sandboxd_store::StepDetails;
use tokio::sync::{Notify, watch};

#[derive(Debug, Default)]
pub struct PendingSteps {
    queue: Mutex<Vec<PendingStep>>,
    added: Notify,
    holds: watch::Sender<usize>,
}

#[derive(Debug)]
pub struct PendingStep {
    pub details: StepDetails,
    /// Where it ran.
    pub guest: Weak<Guest>,
    pub hold: Hold,
}

/// No new step begins until this is dropped.
#[derive(Debug)]
pub struct Hold(watch::Sender<usize>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl PendingSteps {
    pub fn add(&self, details: StepDetails, guest: Weak<Guest>) {
        self.queue.lock().push(PendingStep { details, guest, hold: self.hold() });
        self.added.notify_one();
    }

    pub fn hold(&self) -> Hold {
        self.holds.send_modify(|count| *count += 1);
        Hold(self.holds.clone())
    }

    /// Waits until there are any. It may be cancelled at any time.
    pub async fn any(&self) {
        while self.queue.lock().is_empty() {
            self.added.notified().await;
        }
    }

    pub fn take(&self) -> Vec<PendingStep> {
        std::mem::take(&mut *self.queue.lock())
    }

    pub async fn released(&self) {
        let _ = self.holds.subscribe().wait_for(|count| *count == 0).await;
    }
}
