//! The snapshots that users take and name, and rollbacks to them.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use sandboxd_api::Revision;
use sandboxd_artifacts::{Name, Need, OpenSnapshot};
use sandboxd_common::{Error, Result};
use sandboxd_sandbox::{RollBack, Sandbox};
use sandboxd_store::{Keep, NamedSnapshot, SnapshotDetails, now};
use tokio::task::spawn_blocking;

use crate::Scheduler;
use crate::create::random_id;

#[derive(Clone, Debug)]
pub struct NewSnapshot {
    /// The default is a random one.
    pub name: Option<Name>,
    pub keep: Keep,
    pub metadata: BTreeMap<String, String>,
    pub ttl_seconds: Option<u32>,
}

impl Scheduler {
    /// The sandbox runs on. Its team can then create sandboxes from the name, as from a template.
    pub async fn take_snapshot(
        &self,
        sandbox: &Sandbox,
        NewSnapshot { name, keep, metadata, ttl_seconds }: NewSnapshot,
    ) -> Result<NamedSnapshot> {
        let (services, team) = (&self.services, sandbox.record().team.clone());
        let name = name.unwrap_or_else(|| Name { name: random_id(), tag: None });
        name.check_unreserved()?;
        if services.store.user_template(&team, &name.name).await?.is_some() {
            return Err(Error::Conflict(format!("'{}' is the name of a template", name.name)));
        }
        services.admission.check_snapshot_quota(&team).await?;
        services.admission.check_disk()?;
        let env = self.variables(sandbox).await?;
        let (snapshot, record) = (sandbox.snapshot(keep).await?, sandbox.record());
        let replaced = services.artifacts.find_snapshot(&team, &name).await?;
        let (files, created_at) = (snapshot.snapshot.clone(), now());
        let details = SnapshotDetails {
            metadata,
            template_id: Some(record.template_id.clone()),
            // A paused sandbox's snapshot may be damaged, and can be named all the same.
            bytes: spawn_blocking(move || files.unshared_bytes()).await?.ok(),
            has_memory: Some(keep == Keep::Memory),
        };
        let named = NamedSnapshot {
            team,
            tag: name.tag().into(),
            name: name.name,
            snapshot_id: snapshot.id().into(),
            build_id: snapshot.template.id(),
            sandbox_id: record.id.clone(),
            env,
            created_at,
            expires_at: ttl_seconds.map(|ttl| created_at + SignedDuration::from_secs(ttl.into())),
            details,
        };
        services.store.name_snapshot(&named).await?;
        services.artifacts.references_changed();
        if let Some(replaced) = replaced {
            services.artifacts.release_snapshot(&named.team, &replaced.snapshot_id);
        }
        Ok(named)
    }

    /// What starts from a snapshot of this sandbox gets these.
    pub(crate) async fn variables(&self, sandbox: &Sandbox) -> Result<BTreeMap<String, String>> {
        let (services, record) = (&self.services, sandbox.record());
        match services.store.variables(&record.id).await? {
            Some(variables) => Ok(variables),
            None => Err(Error::NotFound(
                services.registry.explain_missing(Some(&record.team), &record.id).await,
            )),
        }
    }

    pub async fn roll_back(&self, sandbox: &Sandbox, to: &Revision, keep: Keep) -> Result<()> {
        let (description, step) = match to {
            Revision::Step(number) => (format!("to step {number}"), Some(*number)),
            Revision::Snapshot(name) => {
                (format!("to the snapshot {}", Name::existing(name)?.id()), None)
            }
        };
        let (snapshot, keep) = self.open_revision(sandbox, to, keep).await?;
        sandbox.roll_back(RollBack { snapshot, keep, description, step }).await
    }

    /// Also returns how much of it a start can take, which is at most `keep`.
    pub(crate) async fn open_revision(
        &self,
        sandbox: &Sandbox,
        revision: &Revision,
        keep: Keep,
    ) -> Result<(OpenSnapshot, Keep)> {
        let name = match revision {
            Revision::Step(number) => return self.open_step(sandbox, *number, keep).await,
            Revision::Snapshot(name) => Name::existing(name)?,
        };
        let (artifacts, record) = (&self.services.artifacts, sandbox.record());
        let (named, snapshot) =
            artifacts.open_named_snapshot(&record.team, &name, Need::to_start(keep)).await?;
        Ok((snapshot, if named.details.has_memory == Some(false) { Keep::Disk } else { keep }))
    }
}
