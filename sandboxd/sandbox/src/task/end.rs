//! The ways in which a sandbox's task ends: the sandbox ends, or is left for the next daemon.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandboxd_events::with_asker;

use super::Task;
use super::kills::{self, Kill};
use crate::handle::{Asked, Reply};
use crate::policy::{Action, Event};

const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);

impl Task {
    pub(super) async fn kill(&mut self, asked: Asked<Reply>) -> ControlFlow<()> {
        match self.kills.record(asked).await {
            Some(kill) => self.finish_kill(kill).await,
            None => ControlFlow::Continue(()),
        }
    }

    pub(super) async fn finish_kill(
        &mut self,
        Kill { reply, by, recorded }: Kill,
    ) -> ControlFlow<()> {
        debug_assert_eq!(self.decide(Event::Kill), Action::End);
        let (is_recorded, mut disks) = (recorded.is_ok(), Vec::new());
        // If this daemon dies before the row has the kill, the next one needs these.
        if !is_recorded {
            self.unregister();
            disks.extend(self.stopped.take().into_iter().chain(self.unsure_disks.drain(..)));
            self.vm = self.vm.take().or(self.frozen.take().map(|frozen| frozen.vm));
            self.stop_vm().await;
            disks.extend(self.stopped.take());
        }
        with_asker(by, async { self.release_all("kill", kills::REASON) }).await;
        drop(reply.send(recorded));
        if self.keep_recording_end(kills::REASON, is_recorded).await {
            disks.into_iter().for_each(|disk| disk.discard());
        }
        ControlFlow::Break(())
    }

    /// Ends it with no caller waiting. The VM goes whether or not that can be recorded at once.
    pub(super) async fn end(&mut self, cause: &'static str, reason: &str) -> ControlFlow<()> {
        let recorded =
            self.services.store.end_sandbox_urgently(&self.sandbox.record(), reason).await;
        self.release_all(cause, reason);
        self.keep_recording_end(reason, recorded.is_ok()).await;
        ControlFlow::Break(())
    }

    pub(super) fn detach(&mut self) -> ControlFlow<()> {
        self.sandbox.is_detached.store(true, Ordering::SeqCst);
        self.vm.take().into_iter().for_each(|vm| vm.detach());
        self.frozen.take().into_iter().for_each(|frozen| frozen.vm.detach());
        if self.is_all_in_row() {
            self.protect_base();
            self.unregister();
        }
        ControlFlow::Break(())
    }

    /// A client whose stream breaks asks at once what has happened. So the row is written first,
    /// then the sandbox leaves the registry, and its connections are cut last.
    fn release_all(&mut self, cause: &'static str, reason: &str) {
        self.unregister();
        (self.vm, self.frozen, self.reservation) = (None, None, None);
        self.discard_stopped_disk();
        self.unsure_disks.drain(..).for_each(|disk| disk.discard());
        self.services.metrics.ended(cause);
        self.services.events.ended(&self.sandbox.record(), cause, reason);
        tracing::info!(cause, "ended: {reason}");
    }

    /// Returns false if the daemon stops before the row says that the sandbox has ended.
    async fn keep_recording_end(&self, reason: &str, mut is_recorded: bool) -> bool {
        let (services, record) = (&self.services, self.sandbox.record());
        // On a full disk, cleaning this very slot may be what makes room.
        while !is_recorded && services.tasks.wait_to_retry(RECORD_RETRY_DELAY).await {
            let recorded = services.store.end_sandbox(&record, reason).await;
            is_recorded =
                recorded.inspect_err(|error| tracing::error!("recording the end: {error}")).is_ok();
        }
        self.release_base(&record);
        self.release_history();
        is_recorded
    }
}
