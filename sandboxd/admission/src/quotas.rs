//! Which quota holds for a team: its own from the database, or else the default in `[limits]`.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use sandboxd_common::{Error, Limits, Result};
use sandboxd_store::{Quota, Running, TeamId};

use crate::Admission;

/// The quotas that teams have of their own, as they were last read.
#[derive(Debug, Default)]
pub struct OwnQuotas {
    by_team: Mutex<HashMap<TeamId, BTreeMap<Quota, u32>>>,
    /// Keeps an older answer from replacing a newer one.
    reading: tokio::sync::Mutex<()>,
}

impl Admission {
    pub(crate) async fn read_quotas(&self) -> Result<()> {
        let _alone = self.own_quotas.reading.lock().await;
        let teams = self.store.teams_with_quotas().await?;
        *self.own_quotas.by_team.lock() = teams.into_iter().map(|it| (it.id, it.quotas)).collect();
        Ok(())
    }

    pub(crate) fn quota(&self, team: &TeamId, quota: Quota) -> Option<u32> {
        self.own_quota(team, quota).or(self.limits.default_quota(quota))
    }

    fn own_quota(&self, team: &TeamId, quota: Quota) -> Option<u32> {
        self.own_quotas.by_team.lock().get(team)?.get(&quota).copied()
    }

    /// The most that the team may run.
    pub(crate) fn allowed(&self, team: &TeamId) -> Running {
        let most = |quota| self.quota(team, quota).map_or(u64::MAX, u64::from);
        Running {
            sandboxes: most(Quota::Sandboxes),
            cpus: most(Quota::Cpus),
            memory_mib: most(Quota::Memory),
        }
    }

    /// Counts and words a refusal. `state` follows "the team".
    pub(crate) fn over_quota(
        &self,
        team: &TeamId,
        quota: Quota,
        state: &str,
        advice: &str,
    ) -> Error {
        let setting = Limits::setting_of(quota);
        self.metrics.refused(setting);
        let source = match self.own_quota(team, quota) {
            Some(_) => format!("sandboxd team set --{}", quota.name()),
            None => format!("limits.{setting}"),
        };
        let most = self.quota(team, quota).unwrap_or(u32::MAX);
        let unit = if matches!(quota, Quota::Memory | Quota::Storage) { " MiB" } else { "" };
        Error::OverQuota(format!(
            "the team {state}, and its quota is {most}{unit} ({source}); {advice}"
        ))
    }
}
