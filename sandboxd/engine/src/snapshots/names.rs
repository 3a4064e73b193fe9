//! The snapshots that users take and name. Each serves as a template of its team's.

use std::sync::Arc;

use sandboxd_store::{Keep, NamedSnapshot, SnapshotFilter, TeamId, now};

use crate::cluster::Need;
use crate::create::random_id;
use crate::seed::Saved;
use crate::{Engine, Error, Name, Sandbox};

impl Engine {
    /// The sandbox runs on.
    pub async fn snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<Name>,
        keep: Keep,
    ) -> Result<NamedSnapshot, Error> {
        let name = name.unwrap_or_else(|| Name { name: random_id(), tag: None });
        name.check_unreserved()?;
        if self.store.user_template(&sandbox.record().team, &name.name).await?.is_some() {
            return Err(Error::Conflict(format!("'{}' is the name of a template", name.name)));
        }
        self.check_quota(&sandbox.record().team).await?;
        self.admission.check_disk()?;
        let (saved, record) = (sandbox.checkpoint(keep).await?, sandbox.record());
        let named = NamedSnapshot {
            team: record.team.clone(),
            tag: name.tag().into(),
            name: name.name,
            snapshot_id: saved.snapshot.id.clone(),
            build_id: saved.build_id.clone(),
            sandbox_id: record.id.clone(),
            env: record.env.clone(),
            created_at: now(),
        };
        self.store.name_snapshot(&named).await?;
        self.note_named();
        Ok(named)
    }

    pub async fn roll_back(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        snapshot: &str,
        keep: Keep,
    ) -> Result<(), Error> {
        let record = sandbox.record();
        let (name, need) = (Name::existing(snapshot)?, Need::of(keep));
        let (named, saved) = self.named_snapshot(&record.team, &name, need).await?;
        let shape = saved.template.manifest.shape;
        if (shape.cpus, shape.memory_mib) != (record.cpus, record.memory_mib) {
            return Err(Error::Invalid(format!(
                "the snapshot {} has cpuCount {} and memoryMB {}, and the sandbox has others",
                named.id(),
                shape.cpus,
                shape.memory_mib
            )));
        }
        sandbox.roll_back(saved, keep).await
    }

    pub(crate) async fn find_snapshot(
        &self,
        team: &TeamId,
        name: &Name,
    ) -> Result<NamedSnapshot, Error> {
        let filter = SnapshotFilter {
            name: Some(name.name.clone()),
            tag: Some(name.tag().into()),
            ..SnapshotFilter::default()
        };
        self.store.snapshots(team, &filter, 1).await?.pop().ok_or_else(|| name.missing())
    }

    pub(crate) async fn named_snapshot(
        self: &Arc<Self>,
        team: &TeamId,
        name: &Name,
        need: Need,
    ) -> Result<(NamedSnapshot, Saved), Error> {
        let mut named = self.find_snapshot(team, name).await?;
        loop {
            match self.saved(team, &named.snapshot_id, &named.build_id, need).await {
                Ok(saved) => return Ok((named, saved)),
                // The name may have passed to another snapshot just now.
                Err(error) => match self.find_snapshot(team, name).await? {
                    now if now == named => return Err(error.into()),
                    now => named = now,
                },
            }
        }
    }

    pub(crate) async fn check_quota(&self, team: &TeamId) -> Result<(), Error> {
        let most = self.settings.limits.snapshots_per_team;
        if self.store.count_stored(team).await? >= most {
            self.metrics.refused("snapshots_per_team");
            return Err(Error::OverQuota(format!(
                "the team already has {most} snapshots and paused sandboxes \
                 (limits.snapshots_per_team); delete or kill one"
            )));
        }
        Ok(())
    }
}
