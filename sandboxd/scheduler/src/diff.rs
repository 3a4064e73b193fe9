//! Compares the files of two states, by way of a guest that boots from each and has no volumes.

use std::time::Duration;

use sandboxd_api::{Diff, DiffRequest};
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result};
use sandboxd_machine::Comparison;
use sandboxd_sandbox::{DiskReader, Sandbox};
use sandboxd_snapshot::Snapshot;
use sandboxd_store::{Keep, SandboxRecord};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Scheduler;

const COMPARE_TIMEOUT: Duration = Duration::from_secs(300);

impl Scheduler {
    pub async fn diff(&self, sandbox: &Sandbox, request: DiffRequest) -> Result<Diff> {
        let mut comparison =
            Comparison::new(request.path.as_deref(), request.patches != Some(false))?;
        let before = match &request.from {
            Some(revision) => self.open_revision(sandbox, revision, Keep::Disk).await?.0,
            None => self.snapshot_of_template(&sandbox.record()).await?,
        };
        let after = match &request.to {
            Some(revision) => self.open_revision(sandbox, revision, Keep::Disk).await?.0,
            None => sandbox.snapshot_files().await?,
        };
        comparison.has_same_layers = before.template.has_layers_of(&after.template);

        let (services, mut record) = (&self.services, SandboxRecord::clone(&sandbox.record()));
        record.spec.volumes.clear();
        let boot = |snapshot| DiskReader::boot(services, snapshot, record.clone());
        let (before, after) = tokio::try_join!(boot(before), boot(after))?;
        let late = |_| {
            Error::TooLarge(format!(
                "the files were not compared in {COMPARE_TIMEOUT:?}; give a path"
            ))
        };
        tokio::select! {
            compared = timeout(COMPARE_TIMEOUT, comparison.run(&before.guest, &after.guest)) => compared.map_err(late)?,
            _ = services.tasks.stopping() => Err(Error::stopping()),
        }
    }

    async fn snapshot_of_template(&self, record: &SandboxRecord) -> Result<OpenSnapshot> {
        let artifacts = &self.services.artifacts;
        let template = artifacts.replication.open_template(&record.build_id, Need::Whole).await?;
        let (store, own) = (artifacts.local.snapshots.of(&record.team).await?, template.clone());
        let snapshot = spawn_blocking(move || Snapshot::of_template(store, &own)).await??;
        Ok(OpenSnapshot::local(snapshot, template))
    }
}
