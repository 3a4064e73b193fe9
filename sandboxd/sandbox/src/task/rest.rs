//! A paused sandbox that nobody is using has no task, and is nothing but its row. It is then said
//! to rest. The scheduler starts a new task when somebody asks for it, or when it is due.

use std::ops::ControlFlow;
use std::time::Duration;

use sandboxd_store::now;

use super::Task;

/// How long a task waits for a further request before it ends.
pub const LINGER: Duration = Duration::from_millis(250);

impl Task {
    /// Whether its row says all that the task knows.
    pub(super) fn is_all_in_row(&self) -> bool {
        self.sandbox.record().can_rest()
            && !self.is_row_unsure
            && self.vm.is_none()
            && self.stopped.is_none()
            && self.reservation.is_none()
            && self.unsure_disks.is_empty()
    }

    pub(super) fn may_rest(&self) -> bool {
        self.is_all_in_row()
            && self.reader.is_none()
            && self.sandbox.record().due_at().is_none_or(|at| now() < at)
    }

    /// Ends the task, unless somebody has its handle or has left a request.
    pub(super) fn rest(&mut self) -> ControlFlow<()> {
        self.protect_base();
        // The registry, the task and its kills have one handle each.
        let is_unused =
            |handles| handles == 3 && self.requests.is_empty() && self.kills.queue.is_empty();
        let (registry, record) = (&self.services.registry, self.sandbox.record());
        if !registry.remove_if(&record.id, is_unused) {
            return ControlFlow::Continue(());
        }
        if record.due_at().is_some() {
            registry.deadlines_changed.notify_one();
        }
        ControlFlow::Break(())
    }

    /// Garbage collection may have read its row while that was unsure, and counts on finding its
    /// snapshot in the registry. Opening the snapshot makes that pass leave it alone.
    pub(super) fn protect_base(&self) {
        let (record, snapshots) = (self.sandbox.record(), &self.services.artifacts.local.snapshots);
        drop(record.base.as_ref().map(|base| snapshots.get(&record.team, &base.snapshot)));
    }
}
