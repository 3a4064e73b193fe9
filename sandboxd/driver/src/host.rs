//! What all the running VMs of a node use.

use std::sync::Arc;
use std::time::Duration;

use browser_pool::BrowserPool;
use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{Metrics, Result};
use sandboxd_governor::Governor;
use sandboxd_machine::Launcher;
use sandboxd_snapshot::Snapshot;
use sandboxd_store::SandboxRecord;
use sandboxd_volumes::Volumes;

use crate::{Networks, Sampler};

#[derive(Debug)]
pub struct Host {
    pub launcher: Arc<Launcher>,
    pub artifacts: Arc<Artifacts>,
    pub admission: Arc<Admission>,
    pub browsers: Arc<BrowserPool>,
    pub governor: Arc<Governor>,
    pub volumes: Arc<Volumes>,
    pub networks: Arc<Networks>,
    pub sampler: Arc<Sampler>,
    pub metrics: Arc<Metrics>,
    /// A guest that does nothing for this long is reported as idle.
    pub idle_after: Option<Duration>,
}

impl Host {
    /// The snapshot that a sandbox was started from. A new one links to its disk layers and pages.
    pub(crate) async fn base_of(&self, record: &SandboxRecord) -> Result<Option<Arc<Snapshot>>> {
        let Some(base) = &record.base else {
            return Ok(None);
        };
        self.artifacts.replication.whole_snapshot(&record.team, &base.snapshot).await.map(Some)
    }
}
