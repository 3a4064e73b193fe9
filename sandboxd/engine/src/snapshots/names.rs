//! The snapshots that users take and name. Each serves as a template of its team's.

use std::str::FromStr;

use guest_image::BASE;
use sandboxd_store::{Keep, NamedSnapshot, SnapshotFilter, TeamId, now};

use crate::create::random_id;
use crate::seed::Saved;
use crate::{Engine, Error, Sandbox};

const DEFAULT_TAG: &str = "default";

/// `name` or `name:tag`, in any letter case.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotName {
    pub name: String,
    pub tag: Option<String>,
}

impl FromStr for SnapshotName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, tag) =
            lower.split_once(':').map_or((&*lower, None), |(name, tag)| (name, Some(tag)));
        let is_plain = |part: &str| {
            part.len() <= 128
                && part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if !is_plain(name) || !tag.is_none_or(is_plain) {
            return Err(Error::Invalid(format!(
                "a snapshot is called name or name:tag, each a letter or digit and then up to 127 of those, dots, - or _; not '{text}'"
            )));
        }
        Ok(Self { name: name.into(), tag: tag.map(Into::into) })
    }
}

impl Engine {
    /// The sandbox runs on.
    pub async fn snapshot(
        &self,
        sandbox: &Sandbox,
        name: Option<SnapshotName>,
        keep: Keep,
    ) -> Result<NamedSnapshot, Error> {
        let SnapshotName { name, tag } =
            name.unwrap_or_else(|| SnapshotName { name: random_id(), tag: None });
        if name == BASE.name {
            return Err(Error::Invalid(format!("'{name}' is the name of the stock template")));
        }
        self.check_quota(&sandbox.record().team).await?;
        self.admission.check_disk()?;
        let (saved, record) = (sandbox.checkpoint(keep).await?, sandbox.record());
        let named = NamedSnapshot {
            team: record.team.clone(),
            name,
            tag: tag.unwrap_or_else(|| DEFAULT_TAG.into()),
            snapshot_id: saved.snapshot.id.clone(),
            build_id: saved.build_id.clone(),
            sandbox_id: record.id.clone(),
            env: record.env.clone(),
            created_at: now(),
        };
        self.store.name_snapshot(&named).await?;
        self.shelves.released.notify_one();
        Ok(named)
    }

    /// A name with no tag stands for all its tags. Sandboxes that were started from it go on.
    pub async fn delete_snapshot(&self, team: &TeamId, text: &str) -> Result<(), Error> {
        let SnapshotName { name, tag } = text.parse().map_err(|_| not_found(text))?;
        if name == BASE.name {
            return Err(Error::Invalid(format!("the stock template '{name}' can't be deleted")));
        }
        let was_there = self.store.unname_snapshots(team, &name, tag.as_deref()).await?;
        self.shelves.released.notify_one();
        was_there.then_some(()).ok_or_else(|| not_found(text))
    }

    pub async fn roll_back(
        &self,
        sandbox: &Sandbox,
        snapshot: &str,
        keep: Keep,
    ) -> Result<(), Error> {
        let record = sandbox.record();
        let (named, saved) = self.named_snapshot(&record.team, snapshot).await?;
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

    pub(crate) async fn named_snapshot(
        &self,
        team: &TeamId,
        text: &str,
    ) -> Result<(NamedSnapshot, Saved), Error> {
        let SnapshotName { name, tag } = text.parse().map_err(|_| not_found(text))?;
        let filter = SnapshotFilter {
            name: Some(name),
            tag: tag.or(Some(DEFAULT_TAG.into())),
            ..SnapshotFilter::default()
        };
        let find = async || {
            self.store.snapshots(team, &filter, 1).await?.pop().ok_or_else(|| not_found(text))
        };
        let mut named = find().await?;
        loop {
            match self.saved(team, &named.snapshot_id, &named.build_id) {
                Ok(saved) => return Ok((named, saved)),
                // The name may have passed to another snapshot just now.
                Err(error) => match find().await? {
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
                "the team already has {most} snapshots and paused sandboxes (limits.snapshots_per_team); delete or kill one"
            )));
        }
        Ok(())
    }
}

fn not_found(name: &str) -> Error {
    Error::NotFound(format!(
        "template '{name}' not found; this server has: {}, and the team's snapshots",
        BASE.name
    ))
}
