//! Gives tasks to sandboxes that have rows already: after a restart, or when another node's sandbox
//! has passed to this one.

use std::collections::HashMap;
use std::sync::Arc;

use sandboxd_admission::Reservation;
use sandboxd_sandbox::{OwnershipGuard, Resources, Sandbox};
use sandboxd_store::{Cause, SandboxRecord};

use crate::Scheduler;

impl Scheduler {
    /// Gives these sandboxes their tasks, with whatever each has among the `adopted`. A
    /// task acts at once if the sandbox's time has passed or its VM is gone. Returns those whose
    /// VMs are gone.
    pub fn recover(
        &self,
        records: Vec<SandboxRecord>,
        adopted: &mut HashMap<String, Resources>,
    ) -> Vec<Arc<Sandbox>> {
        let mut lost = Vec::new();
        for record in records.into_iter().filter(|it| it.node == self.services.store.node()) {
            let mut resources = adopted.remove(&record.id).unwrap_or_default();
            // The API has reported it as running, so it must find room to resume.
            if record.pause_cause() == Some(Cause::Move) {
                resources.reservation = Some(self.force_reserve(&record));
            }
            let is_lost = record.paused.is_none() && resources.vm.is_none();
            let ownership = self.services.registry.take_ownership(&record.id);
            let sandbox = self.adopt(ownership.expect("each row comes once"), record, resources);
            lost.extend(is_lost.then_some(sandbox));
        }
        lost
    }

    /// Starts the task of a sandbox whose row names this node. One that runs or is only idle was
    /// admitted before, so it counts against the limits even if that passes them.
    pub fn adopt(
        &self,
        ownership: OwnershipGuard,
        record: SandboxRecord,
        mut resources: Resources,
    ) -> Arc<Sandbox> {
        if resources.vm.is_some() || record.pause_cause() == Some(Cause::Idle) {
            resources.reservation = Some(self.force_reserve(&record));
        }
        self.services.spawn_task(ownership, record, resources)
    }

    fn force_reserve(&self, record: &SandboxRecord) -> Reservation {
        self.services.admission.force_reserve(&record.team, record.into())
    }
}
