//! Gets at the files of a snapshot. The host never parses a VM's disk, so a VM of its own boots from
//! that disk. It has no network, none of the sandbox's processes run in it, and what it writes is
//! thrown away.

use std::sync::Arc;

use anyhow::Context;
use sandboxd_admission::Reservation;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Result, Stopwatch};
use sandboxd_machine::Guest;
use sandboxd_store::{Network, SandboxRecord};

use super::Services;
use crate::driver::{RestoreMode, StartSource, Vm};

#[derive(Debug)]
pub struct DiskReader {
    pub guest: Arc<Guest>,
    vm: Box<dyn Vm>,
    /// What its VM was started with.
    record: SandboxRecord,
    /// Keeps the snapshot and its template.
    _source: StartSource,
    _reservation: Reservation,
}

impl DiskReader {
    pub async fn boot(
        services: &Services,
        snapshot: OpenSnapshot,
        mut record: SandboxRecord,
    ) -> Result<Self> {
        let shape = snapshot.template.manifest.shape;
        (record.cpus, record.memory_mib) = (shape.cpus, shape.memory_mib);
        record.spec.network = Network { allow_internet_access: Some(false), ..Network::default() };
        let _reservation = services.admission.admit(&record.team, None, (&record).into()).await?;
        let (source, mut watch) =
            (StartSource::Snapshot(snapshot, RestoreMode::ReadFiles), Stopwatch::start());
        let vm = services.driver.start(&source, &mut record, None, &mut watch).await?.vm;
        tracing::info!(millis = watch.millis(), "booted a copy of its disk");
        let guest = vm.guest().context("it has no guest")?;
        Ok(Self { guest, vm, record, _source: source, _reservation })
    }

    /// Resolves once its VM is lost. It may be cancelled at any time.
    pub(super) async fn lost(&mut self) {
        self.vm.watch(&self.record).await;
    }
}
