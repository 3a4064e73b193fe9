//! After a restart of the daemon, matches sandboxes' rows with the slots that the last one left.
//!
//! A row names a slot and a random lease. A slot belongs to that row only if it holds that lease.

use std::collections::HashMap;

use sandboxd_jail::{Found, Lease, Wanted};
use sandboxd_machine::Machine;
use sandboxd_sandbox::Resources;
use sandboxd_store::SandboxRecord;

use crate::start::VmDriver;
use crate::stopped::{StoppedDisk, lease_of};
use crate::vm::RunningVm;

/// What to keep of each slot that one of these sandboxes needs. Only a VM of a sandbox that `node`
/// still owns may run on. Of the others, the disk is kept.
pub fn wanted_slots(records: &[SandboxRecord], node: &str) -> HashMap<Lease, Wanted> {
    let wanted = |record: &SandboxRecord| match (record.paused.is_none() || record.is_frozen())
        && record.node == node
    {
        true => (lease_of(record), Wanted::Vmm),
        false => (lease_of(record), Wanted::Files),
    };
    records.iter().filter(|record| record.needs_slot()).map(wanted).collect()
}

impl VmDriver {
    /// Takes control of the slots that [`wanted_slots`] asked for. Returns what each sandbox has in
    /// its slot, by the sandbox's id.
    pub async fn adopt(
        &self,
        found: Found,
        records: &[SandboxRecord],
    ) -> HashMap<String, Resources> {
        let with_slots = records.iter().filter(|record| record.needs_slot());
        let owners: HashMap<_, _> = with_slots.map(|record| (lease_of(record), record)).collect();
        let mut adopted = HashMap::new();
        for slot in found.stopped {
            let id = owners[slot.lease()].id.clone();
            let disk = Box::new(StoppedDisk { host: self.host.clone(), slot });
            adopted.insert(id, Resources { stopped: Some(disk), ..Resources::default() });
        }
        for jailed in found.running {
            let record = owners[jailed.lease()];
            let vm = match sandboxd_runtime::adopt(&record.hypervisor, jailed) {
                Ok(vm) => vm,
                Err(error) => {
                    tracing::error!(slot = record.slot, "adopting a VMM: {error:#}");
                    continue;
                }
            };
            tracing::info!(id = record.id, slot = record.slot, "adopted");
            let egress = self.host.networks.attach(record, vm.jailed.namespace()).await;
            let vm = RunningVm::adopt(self.host.clone(), Machine::new(vm), egress, record).await;
            let resources = Resources { vm: Some(Box::new(vm)), ..Resources::default() };
            adopted.insert(record.id.clone(), resources);
        }
        adopted
    }
}
