//! Shows teams' quotas with their use: to each team its own, and in the metrics with no names.

use std::collections::HashMap;
use std::time::Duration;

use sandboxd_common::{Result, set_gauge};
use sandboxd_store::{Quota, Running, TeamId};
use tokio::time::{Instant, timeout};

use crate::Admission;

/// Anybody may ask for the metrics, so they query the database at most this often, and this long.
const GAUGES_INTERVAL: Duration = Duration::from_secs(1);

/// Memory is in MiB here, and storage in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaUse {
    pub used: u64,
    /// With no quota for storage, it is what the team could grow to now.
    pub limit: Option<u64>,
}

/// What only the database knows of teams' use.
struct Recorded {
    /// None outside a cluster.
    running: Option<HashMap<TeamId, Running>>,
    variants: HashMap<TeamId, Vec<String>>,
}

impl Admission {
    /// In the order of [`Quota::ALL`].
    pub async fn quota_uses(&self, team: &TeamId) -> Result<[QuotaUse; 5]> {
        self.read_quotas().await?;
        let recorded = self.recorded(Some(team)).await?;
        Ok(Quota::ALL.map(|quota| self.quota_use(team, quota, &recorded)))
    }

    /// While the database gives no answer, the gauges of quotas keep their values.
    pub async fn update_gauges(&self) {
        self.metrics.load.set(f64::from(self.load_percent()) / 100.0);
        set_gauge(&self.metrics.queued_starts, self.starting.waiting());
        set_gauge(&self.metrics.queued_saves, self.saving.waiting());
        {
            let mut due = self.gauges_due.lock();
            if Instant::now() < *due {
                return;
            }
            *due = Instant::now() + GAUGES_INTERVAL;
        }
        let read =
            async { Result::<_>::Ok((self.store.teams().await?, self.recorded(None).await?)) };
        let Ok(Ok((teams, recorded))) = timeout(GAUGES_INTERVAL, read).await else { return };
        for quota in Quota::ALL {
            let share = |QuotaUse { used, limit }| match limit {
                Some(limit) if used > 0 => used as f64 / limit.max(1) as f64,
                _ => 0.0,
            };
            let uses = teams.iter().map(|team| self.quota_use(&team.id, quota, &recorded));
            self.metrics.quota_shares(quota.name(), &uses.map(share).collect::<Vec<_>>());
        }
    }

    async fn recorded(&self, team: Option<&TeamId>) -> Result<Recorded> {
        let variants = self.store.variants_in_use(team).await?;
        let running = match self.membership.has_peers() {
            true => Some(self.store.running_in_cluster(team).await?),
            false => None,
        };
        Ok(Recorded { running, variants })
    }

    fn quota_use(&self, team: &TeamId, quota: Quota, recorded: &Recorded) -> QuotaUse {
        let running = match &recorded.running {
            Some(by_team) => by_team.get(team).copied().unwrap_or_default(),
            None => self.ledger.lock().of(team),
        };
        let used = match quota {
            Quota::Sandboxes => running.sandboxes,
            Quota::Cpus => running.cpus,
            Quota::Memory => running.memory_mib,
            Quota::Variants => recorded.variants.get(team).map_or(0, Vec::len) as u64,
            Quota::Storage => {
                let used = self.storage.space.lock().of(team).everywhere();
                let limit =
                    self.storage_quota(team).or_else(|| Some(used + self.storage_left(team)));
                return QuotaUse { used, limit };
            }
        };
        QuotaUse { used, limit: self.quota(team, quota).map(u64::from) }
    }
}
