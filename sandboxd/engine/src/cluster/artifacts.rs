//! Keeps the database's account of what this node holds true, and makes that durable.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_snapshot::{Isolation, Snapshot, Template};
use sandboxd_store::{Artifact, OwnReplica, TeamId};
use tokio::task::spawn_blocking;

use crate::Engine;
use crate::seed::Saved;

impl Engine {
    /// It must come before any row names the template.
    pub(crate) async fn hold_template(&self, template: &Template) -> Result<()> {
        if self.node.is_none() {
            return Ok(());
        }
        self.store.add_artifact(&Artifact { id: template.id(), ..Artifact::default() }).await
    }

    /// The same for a snapshot.
    pub(crate) async fn hold_snapshot(&self, team: &TeamId, snapshot: &Snapshot) -> Result<()> {
        if self.node.is_none() {
            return Ok(());
        }
        let (build, machine) = snapshot.origin()?;
        let artifact = Artifact {
            id: snapshot.id.clone(),
            snapshot_of: Some((team.clone(), build)),
            machine: machine.map(serde_json::to_value).transpose()?,
            ..Artifact::default()
        };
        self.store.add_artifact(&artifact).await
    }

    /// Takes hold of all in the data folder that is used, such as what has been imported. It must
    /// come before the first collection.
    pub(crate) async fn hold_all(&self) -> Result<()> {
        let held: HashSet<_> =
            self.store.own_replicas().await?.into_iter().map(|it| it.artifact.id).collect();
        let (snapshots, templates) = (self.snapshot_stores.list(), self.library.list()?);
        let all = templates.iter().chain(snapshots.iter().map(|(_, id)| id));
        let unheld: Vec<_> = all.filter(|id| !held.contains(*id)).cloned().collect();
        let used = self.store.used_among(&unheld).await?;
        for id in templates.iter().filter(|id| used.contains(*id)) {
            if let Ok(template) = self.library.open(id) {
                self.hold_template(&template).await?;
            }
        }
        for (team, id) in snapshots.iter().filter(|(_, id)| used.contains(id)) {
            let snapshot = self.snapshot_stores.get(team, id)?;
            if snapshot.origin().is_ok() {
                self.hold_snapshot(team, &snapshot).await?;
            } else {
                // It is damaged, and this keeps it for a boot from its disk.
                let snapshot_of = Some((team.clone(), String::new()));
                self.store
                    .add_artifact(&Artifact { id: id.clone(), snapshot_of, ..Artifact::default() })
                    .await?;
            }
        }
        Ok(())
    }

    /// What this node keeps for the cluster's sake, beside what its own sandboxes need.
    pub(crate) async fn kept_for_cluster(&self) -> Result<Vec<String>> {
        let Some(node) = &self.node else {
            return Ok(Vec::new());
        };
        let cached_for = Duration::from_secs(node.settings.cache_seconds.into());
        let is_kept = |it: &OwnReplica| match it.artifact.is_durable {
            true => it.is_used && it.age < cached_for,
            false => it.is_used || it.is_awaited,
        };
        Ok(self
            .store
            .own_replicas()
            .await?
            .into_iter()
            .filter(is_kept)
            .map(|it| it.artifact.id)
            .collect())
    }

    /// Those that this node has whole, and that should be in the bucket but aren't.
    pub(super) async fn undurable(&self) -> Result<Vec<Artifact>> {
        let is_going = self.node().members.is_draining() || self.is_stopping();
        let is_due = |it: &OwnReplica| {
            it.is_whole && !it.artifact.is_durable && (it.must_last || is_going && it.is_awaited)
        };
        Ok(self
            .store
            .own_replicas()
            .await?
            .into_iter()
            .filter(is_due)
            .map(|it| it.artifact)
            .collect())
    }

    /// Work on an artifact fails when that is deleted under it, which is no fault.
    async fn if_still_due(&self, id: &str, result: Result<()>) -> Result<()> {
        let is_excused = result.is_err() && !self.undurable().await?.iter().any(|it| it.id == id);
        if is_excused { Ok(()) } else { result }
    }

    /// One that fails holds up no other.
    pub(super) async fn describe_all(&self) -> Result<()> {
        let mut result = Ok(());
        for Artifact { id, .. } in self.undurable().await?.iter().filter(|it| !it.is_described) {
            result = result.and(self.if_still_due(id, self.describe(id).await).await);
        }
        result
    }

    async fn describe(&self, id: &str) -> Result<()> {
        let node = self.node();
        let _turn = node.visits.turns.lock(&TeamId::default(), id).await;
        match self.store.artifact(id).await?.filter(|it| !it.is_described).map(|it| it.snapshot_of)
        {
            None => return Ok(()),
            Some(None) => {
                let template = self.library.open(id)?;
                node.exchange.describe(id, id, template.files()?).await?;
            }
            Some(Some((team, _))) => {
                let snapshot = self.snapshot_stores.get(&team, id)?;
                node.exchange.describe(id, team.as_str(), snapshot.files()?).await?;
            }
        }
        node.described.notify_one();
        Ok(())
    }

    /// Readies a snapshot for another node that is about to start from it.
    pub(crate) async fn offer(&self, saved: &Saved) -> Result<()> {
        self.describe(&saved.build_id).await?;
        self.describe(&saved.snapshot.id).await?;
        let is_vm = saved.template.manifest.hypervisor.isolation() == Isolation::Vm;
        let path = self.node().exchange.shared_image(&saved.snapshot.id);
        let (Some(path), saved) = (path.filter(|it| is_vm && !it.exists()), saved.clone()) else {
            return Ok(());
        };
        let write = move || {
            saved.snapshot.memory()?.map_or(Ok(()), |it| it.write_image(&saved.template, &path))
        };
        if let Err(error) = spawn_blocking(write).await? {
            tracing::warn!("putting a snapshot in the shared pool: {error:#}");
        }
        Ok(())
    }

    /// Of the nodes that are up, the one that has had an artifact longest uploads it.
    pub(super) async fn upload_all(&self) -> Result<()> {
        let mut result = Ok(());
        for Artifact { id, .. } in self.undurable().await?.iter().filter(|it| it.is_described) {
            let first = self.store.replicas(id).await?.into_iter().find(|replica| replica.is_up);
            if first.is_none_or(|replica| replica.node == self.store.node()) {
                match self.node().exchange.upload(id).await {
                    Err(error) if error.is::<sandboxd_cluster::BucketDown>() => return Err(error),
                    uploaded => result = result.and(self.if_still_due(id, uploaded).await),
                }
            }
        }
        result
    }

    pub(super) async fn tidy(self: &Arc<Self>) -> Result<()> {
        self.tidy_visits().await?;
        self.node().exchange.trim_file_store().await?;
        self.node().exchange.collect().await
    }
}
