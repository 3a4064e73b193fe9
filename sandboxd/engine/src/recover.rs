//! After a restart: matches the database's rows with the VMMs that still run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use sandboxd_jail::{Jailed, Lease};
use sandboxd_store::{SandboxRecord, Store};

use crate::Engine;
use crate::machine::Machine;
use crate::sandbox::{rules, supervise};

/// The sandboxes that the database holds to be running.
pub struct Claims(HashMap<Lease, SandboxRecord>);

impl Claims {
    pub async fn load(store: &Store) -> Result<Self> {
        let lease = |record: &SandboxRecord| Lease { slot: record.slot, id: record.lease.clone() };
        Ok(Self(
            store.all_running().await?.into_iter().map(|record| (lease(&record), record)).collect(),
        ))
    }

    pub fn leases(&self) -> HashSet<Lease> {
        self.0.keys().cloned().collect()
    }

    /// Gives each survivor its task, which ends it at once if its time has passed meanwhile.
    pub async fn settle(mut self, engine: &Arc<Engine>, survivors: Vec<Jailed>) {
        for jailed in survivors {
            let lease = jailed.lease().clone();
            match sandboxd_runtime::adopt(&self.0[&lease].hypervisor, jailed) {
                Ok(vm) => {
                    let record = self.0.remove(&lease).expect("it was just read");
                    tracing::info!(id = record.id, slot = record.slot, "adopted");
                    let reservation = engine.admission.count(&record.team, record.memory_mib);
                    let egress = match rules(&record.network) {
                        Ok(rules) => engine.attach(vm.jailed.namespace(), &rules).await,
                        Err(_) => None,
                    };
                    supervise(engine, record, Machine::of(vm), egress, reservation);
                }
                Err(error) => tracing::error!(slot = lease.slot, "adopting a VMM: {error:#}"),
            }
        }
        for record in self.0.into_values() {
            let reason = "its VMM ended while the daemon was not running";
            tracing::warn!(id = record.id, cause = "lost", "ended: {reason}");
            engine.metrics.ended("lost");
            if let Err(error) = engine.store.end_sandbox(&record.id, reason).await {
                tracing::error!(id = record.id, "recording the end: {error:#}");
            }
        }
    }
}
