//! After a restart: matches the database's rows with the VMMs that still run.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use sandboxd_jail::{Found, Lease, StoppedSlot, Wanted};
use sandboxd_store::{SandboxRecord, Store};

use crate::machine::Machine;
use crate::sandbox::{Run, rules, supervise};
use crate::{Engine, Sandbox};

/// The sandboxes that the database holds to be running, and to be paused.
pub struct Claims {
    running: HashMap<Lease, SandboxRecord>,
    paused: Vec<SandboxRecord>,
    /// Those that ran here, and have passed to other nodes while this one was down.
    taken_over: Vec<SandboxRecord>,
}

/// The disks of lost VMs that were found at the start, by their sandboxes' ids, until a task takes
/// them.
#[derive(Debug, Default)]
pub struct StoppedSlots(Mutex<HashMap<String, StoppedSlot>>);

impl StoppedSlots {
    pub fn ids(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }

    /// The slot that has this sandbox's latest disk. One with an outdated disk is discarded.
    pub fn claim(&self, record: &SandboxRecord) -> Option<StoppedSlot> {
        self.is_needed_by(&record.id, Some(record));
        self.0.lock().remove(&record.id)
    }

    /// If not, the slot is discarded.
    pub fn is_needed_by(&self, id: &str, record: Option<&SandboxRecord>) -> bool {
        let mut slots = self.0.lock();
        let is_needed = (slots.get(id).zip(record))
            .is_some_and(|(slot, record)| record.needs_slot() && *slot.lease() == lease(record));
        if !is_needed && let Some(slot) = slots.remove(id) {
            slot.discard();
        }
        is_needed
    }
}

fn lease(record: &SandboxRecord) -> Lease {
    Lease { slot: record.slot, id: record.lease.clone() }
}

impl Claims {
    pub async fn load(store: &Store, slots: &Path) -> Result<Self> {
        let (paused, running): (_, Vec<_>) =
            store.own_sandboxes().await?.into_iter().partition(|record| record.paused.is_some());
        Ok(Self {
            running: running.into_iter().map(|record| (lease(&record), record)).collect(),
            paused,
            taken_over: store.taken_over_from(&sandboxd_jail::leases(slots)?).await?,
        })
    }

    fn with_slots(&self) -> impl Iterator<Item = &SandboxRecord> {
        let all = self.running.values().chain(&self.paused).chain(&self.taken_over);
        all.filter(|record| record.needs_slot())
    }

    pub fn wanted(&self) -> HashMap<Lease, Wanted> {
        let wanted = |lease: Lease| match self.running.contains_key(&lease) {
            true => (lease, Wanted::Vmm),
            false => (lease, Wanted::Files),
        };
        self.with_slots().map(lease).map(wanted).collect()
    }

    /// Gives each sandbox its task, which acts at once if its time has passed or its VMM is gone.
    /// Returns those whose VMMs are.
    pub async fn settle(mut self, engine: &Arc<Engine>, found: Found) -> Vec<Arc<Sandbox>> {
        let owners: HashMap<_, _> =
            self.with_slots().map(|it| (lease(it), it.id.clone())).collect();
        let stopped = found.stopped.into_iter().map(|slot| (owners[slot.lease()].clone(), slot));
        engine.stopped_slots.0.lock().extend(stopped);
        let supervise = |record: SandboxRecord, run, reservation| {
            let ticket = engine.tickets.take(&record.id).expect("each row comes once");
            supervise(engine, ticket, record, run, reservation)
        };
        for jailed in found.running {
            let lease = jailed.lease().clone();
            match sandboxd_runtime::adopt(&self.running[&lease].hypervisor, jailed) {
                Ok(vm) => {
                    let record = self.running.remove(&lease).expect("it was just read");
                    tracing::info!(id = record.id, slot = record.slot, "adopted");
                    let reservation = engine.admission.count(&record.team, record.memory_mib);
                    let egress = match rules(&record.network) {
                        Ok(rules) => engine.attach(vm.jailed.namespace(), &rules).await,
                        Err(_) => None,
                    };
                    supervise(
                        record,
                        Some(Run::new(Machine::of(vm), egress).adopted()),
                        Some(reservation),
                    );
                }
                Err(error) => tracing::error!(slot = lease.slot, "adopting a VMM: {error:#}"),
            }
        }
        for record in self.paused {
            let reservation = (!record.seems_paused())
                .then(|| engine.admission.count(&record.team, record.memory_mib));
            supervise(record, None, reservation);
        }
        self.running.into_values().map(|record| supervise(record, None, None)).collect()
    }
}
