//! Describes this node's artifacts, so that other nodes can fetch them, and uploads those that must
//! outlive the node.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use anyhow::Result;
use sandboxd_artifacts::{OpenSnapshot, Replication};
use sandboxd_common::{Error, Membership};
use sandboxd_snapshot::Isolation;
use sandboxd_store::{Artifact, OwnReplica};
use tokio::task::spawn_blocking;

use super::Replicator;
use crate::bucket::BucketDown;

impl Replicator {
    /// Registers this node as a replica of all in its data folder that is in use, such as what has
    /// been imported. It must come before the first garbage collection.
    pub async fn register_all(&self) -> Result<(), Error> {
        let (snapshots, templates) =
            (self.local.snapshots.list().await?, self.local.templates.list()?);
        let all = templates.iter().chain(snapshots.iter().map(|(_, id)| id));
        let mut others: Vec<_> = all.cloned().collect();
        let replicas = self.own_replicas(&others).await?;
        let registered: HashSet<_> = replicas.into_iter().map(|it| it.artifact.id).collect();
        others.retain(|id| !registered.contains(id));
        let used = self.store.used_among(&others).await?;
        for id in templates.iter().filter(|id| used.contains(*id)) {
            if let Ok(template) = self.local.templates.open(id) {
                self.register_template(&template).await?;
            }
        }
        for (team, id) in snapshots.iter().filter(|(_, id)| used.contains(id)) {
            let snapshot = self.local.snapshots.get(team, id)?;
            if snapshot.origin().is_ok() {
                self.register_snapshot(team, &snapshot).await?;
            } else {
                // It is damaged, and this keeps it for a boot from its disk.
                let snapshot_of = Some((team.clone(), String::new()));
                let artifact = Artifact { id: id.clone(), snapshot_of, ..Artifact::default() };
                self.register(&artifact).await?;
            }
        }
        Ok(())
    }

    /// The artifacts that this node has whole, and that should be in the bucket but aren't.
    pub(crate) async fn due_for_upload(&self) -> Result<Vec<Artifact>> {
        let is_leaving = self.cluster.members.is_draining() || self.tasks.is_stopping();
        let is_due = |it: &OwnReplica| {
            it.is_whole && !it.artifact.is_durable && (it.must_last || is_leaving && it.is_awaited)
        };
        self.mark_all_once().await?;
        let marked = self.undurable.list();
        let replicas = self.own_replicas(&marked.ids).await?;
        let undurable = replicas.iter().map(|it| &it.artifact).filter(|it| !it.is_durable);
        let undurable: HashSet<_> = undurable.map(|it| &it.id).collect();
        marked.clear(|id| undurable.contains(id));
        let due = Vec::from_iter(replicas.into_iter().filter(is_due).map(|it| it.artifact));
        self.awaiting_upload.store(due.len() as u64, Ordering::SeqCst);
        Ok(due)
    }

    /// An artifact that fails holds up no other.
    pub(crate) async fn describe_all(&self) -> Result<()> {
        let mut result = Ok(());
        for Artifact { id, .. } in self.due_for_upload().await?.iter().filter(|it| !it.is_described)
        {
            result = result.and(self.ignore_if_deleted(id, self.describe(id).await).await);
        }
        result
    }

    /// Of an artifact's replicas that are up, the oldest uploads it.
    pub(crate) async fn upload_all(&self) -> Result<()> {
        let mut result = Ok(());
        let mut due = self.due_for_upload().await?;
        due.retain(|it| it.is_described);
        for Artifact { id, snapshot_of, .. } in &due {
            let first = self.store.replicas(id).await?.into_iter().find(|replica| replica.is_up);
            if first.is_none_or(|replica| replica.node == self.store.node()) {
                match self.cluster.exchange.upload(id).await {
                    Err(error) if error.is::<BucketDown>() => return Err(error),
                    uploaded => result = result.and(self.ignore_if_deleted(id, uploaded).await),
                }
                let device =
                    self.cluster.exchange.device.as_ref().filter(|_| snapshot_of.is_none());
                device.inspect(|device| device.note_change());
            }
        }
        result
    }

    /// Work on an artifact fails if that is deleted meanwhile, which is no fault.
    async fn ignore_if_deleted(&self, id: &str, result: Result<()>) -> Result<()> {
        let is_deleted =
            result.is_err() && !self.due_for_upload().await?.iter().any(|it| it.id == id);
        if is_deleted { Ok(()) } else { result }
    }

    pub(crate) async fn describe(&self, id: &str) -> Result<()> {
        let (_turn, exchange) = (self.turns.lock(id.into()).await, &self.cluster.exchange);
        match self.store.artifact(id).await?.filter(|it| !it.is_described).map(|it| it.snapshot_of)
        {
            None => return Ok(()),
            Some(None) => {
                let template = self.local.templates.open(id)?;
                exchange.describe(id, id, template.files()?).await?;
                exchange.device.iter().for_each(|device| device.note_change());
            }
            Some(Some((team, _))) => {
                let snapshot = self.local.snapshots.get(&team, id)?;
                exchange.describe(id, team.as_str(), snapshot.files()?).await?;
            }
        }
        self.described.notify_one();
        Ok(())
    }

    /// Writes an image of a VM's memory to the pool that the nodes share, if there is one.
    pub(super) async fn share_memory(&self, open: &OpenSnapshot) -> Result<(), Error> {
        let is_vm = open.template.manifest.hypervisor.isolation() == Isolation::Vm;
        let path = self.cluster.exchange.shared_image(open.id());
        let (Some(path), open) = (path.filter(|it| is_vm && !it.exists()), open.clone()) else {
            return Ok(());
        };
        let write = move || {
            open.snapshot.memory()?.map_or(Ok(()), |it| it.write_image(&open.template, &path))
        };
        if let Err(error) = spawn_blocking(write).await? {
            tracing::warn!("putting a snapshot in the shared pool: {error:#}");
        }
        Ok(())
    }
}
