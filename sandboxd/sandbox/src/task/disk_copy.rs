//! Reads a paused sandbox's files without resuming it. The host never parses a VM's disk, so a VM
//! of its own boots from that disk. It has no network, none of the sandbox's processes run in it,
//! and what it writes is thrown away.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandboxd_admission::Reservation;
use sandboxd_artifacts::Need;
use sandboxd_common::{Result, Stopwatch};
use sandboxd_store::{Keep, Network, SandboxRecord};
use tokio::time::{Instant, sleep_until};

use super::Task;
use crate::driver::{RestoreMode, StartSource, Vm};
use crate::handle::DiskCopy;

/// How long the VM waits for a further request.
const LINGER: Duration = Duration::from_secs(5);

pub struct Reader {
    vm: Box<dyn Vm>,
    copy: Arc<DiskCopy>,
    /// What its VM was started with.
    record: SandboxRecord,
    kept_until: Instant,
    /// Keeps the snapshot and its template.
    _source: StartSource,
    _reservation: Reservation,
}

impl Reader {
    /// Resolves once nobody needs it, or its VM is lost. It may be cancelled at any time.
    pub async fn finished(&mut self) {
        loop {
            tokio::select! {
                _ = self.vm.watch(&self.record) => return,
                () = sleep_until(self.kept_until) => {}
            }
            if Arc::strong_count(&self.copy) == 1 {
                return;
            }
            self.kept_until = Instant::now() + LINGER;
        }
    }
}

impl Task {
    pub(super) async fn disk_copy(&mut self) -> Result<Option<Arc<DiskCopy>>> {
        if self.vm.is_some() {
            return Ok(None);
        }
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => Box::new(self.start_reader().await?),
        };
        reader.kept_until = Instant::now() + LINGER;
        Ok(Some(self.reader.insert(reader).copy.clone()))
    }

    async fn start_reader(&mut self) -> Result<Reader> {
        let snapshot = self.own_snapshot(Need::to_start(Keep::Disk)).await?;
        let (services, mut record) = (self.services.clone(), self.draft());
        record.spec.network = Network { allow_internet_access: Some(false), ..Network::default() };
        let _reservation = services.admission.admit(&record.team, (&record).into()).await?;
        let (source, mut watch) =
            (StartSource::Snapshot(snapshot, RestoreMode::ReadFiles), Stopwatch::start());
        let starting = services.driver.start(&source, &mut record, None, &mut watch);
        let vm = self.kills.unless_killed(starting).await?.vm;
        tracing::info!(millis = watch.millis(), "booted a copy of its disk");
        let copy = DiskCopy { guest: vm.guest().context("it has no guest")? }.into();
        Ok(Reader { vm, copy, record, kept_until: Instant::now(), _source: source, _reservation })
    }
}
