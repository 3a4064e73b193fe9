//! The disk that a lost VM has left in its slot.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Result, crash_point};
use sandboxd_jail::{Lease, StoppedSlot};
use sandboxd_runtime::{DISK_PATHS, disk_left_in};
use sandboxd_sandbox::StoppedVm;
use sandboxd_snapshot::{Draft, GuestRam, Source};
use sandboxd_store::SandboxRecord;
use tokio::task::spawn_blocking;

use crate::host::Host;

#[derive(Debug)]
pub struct StoppedDisk {
    pub host: Arc<Host>,
    pub slot: StoppedSlot,
}

pub fn lease_of(record: &SandboxRecord) -> Lease {
    Lease { slot: record.slot, id: record.lease.clone() }
}

#[async_trait]
impl StoppedVm for StoppedDisk {
    fn is_needed_by(&self, record: &SandboxRecord) -> bool {
        record.needs_slot() && *self.slot.lease() == lease_of(record)
    }

    async fn save_disk(&self, record: &SandboxRecord) -> Result<OpenSnapshot> {
        let (artifacts, folder) = (&self.host.artifacts, self.slot.folder().await?);
        let template =
            artifacts.replication.open_template(&record.build_id, Need::Readable).await?;
        let source = Source::<GuestRam> {
            build: record.build_id.clone(),
            template: template.clone(),
            parent: self.host.base_of(record).await?,
            written: disk_left_in(&record.hypervisor, &folder).context("finding its disk")?,
            paths: DISK_PATHS,
            memory: None,
        };
        let store = artifacts.local.snapshots.of(&record.team).await?;
        let bytes = source.written.allocated_bytes();
        let _turn = self.host.admission.turn_to_rescue(&record.team, bytes).await?;
        let saved = spawn_blocking(move || Draft::read(store, source)?.commit()).await?;
        let snapshot = saved.context("saving its lost VM's disk")?;
        artifacts.replication.register_snapshot(&record.team, &snapshot).await?;
        crash_point("salvage");
        Ok(OpenSnapshot::local(snapshot, template))
    }

    fn discard(self: Box<Self>) {
        self.slot.discard();
    }
}
