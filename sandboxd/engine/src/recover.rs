//! After a restart: matches the database's rows with the VMMs that still run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use sandboxd_jail::{Jailed, Lease};
use sandboxd_store::{SandboxRecord, Store};

use crate::machine::Machine;
use crate::sandbox::{Run, rules, supervise};
use crate::{Engine, Sandbox};

/// The sandboxes that the database holds to be running, and to be paused.
pub struct Claims {
    running: HashMap<Lease, SandboxRecord>,
    paused: Vec<SandboxRecord>,
}

impl Claims {
    pub async fn load(store: &Store) -> Result<Self> {
        let lease = |record: &SandboxRecord| Lease { slot: record.slot, id: record.lease.clone() };
        let (paused, running): (_, Vec<_>) =
            store.own_sandboxes().await?.into_iter().partition(|record| record.paused.is_some());
        Ok(Self {
            running: running.into_iter().map(|record| (lease(&record), record)).collect(),
            paused,
        })
    }

    pub fn leases(&self) -> HashSet<Lease> {
        self.running.keys().cloned().collect()
    }

    /// Gives each sandbox its task, which acts at once if its time has passed or its VMM is gone.
    /// Returns those whose VMMs are.
    pub async fn settle(
        mut self,
        engine: &Arc<Engine>,
        survivors: Vec<Jailed>,
    ) -> Vec<Arc<Sandbox>> {
        let supervise = |record: SandboxRecord, run, reservation| {
            let ticket = engine.tickets.take(&record.id).expect("each row comes once");
            supervise(engine, ticket, record, run, reservation)
        };
        for jailed in survivors {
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
