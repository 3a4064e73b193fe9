//! Deletes events and usage that are too old, and events that take too much room.

use std::time::Duration;

use jiff::SignedDuration;
use sandboxd_common::Membership;
use sandboxd_store::{Event, Period, Result, now};
use tokio::time::{Instant, sleep};

use crate::{Recorder, kind};

const TRIM_INTERVAL: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// A category is trimmed whenever this part of its limit has been added.
const TRIM_STEPS: u64 = 16;
const HOURS_KEPT_FOR: SignedDuration = SignedDuration::from_hours(400 * 24);

impl Recorder {
    pub(crate) async fn keep_forgetting(&self, membership: &dyn Membership) {
        let mut sweep_at = Instant::now();
        loop {
            sleep(TRIM_INTERVAL).await;
            let mut done = self.trim_grown().await;
            if sweep_at <= Instant::now() && membership.is_leader() {
                sweep_at = Instant::now() + SWEEP_INTERVAL;
                done = done.and(self.sweep().await);
            }
            if let Some(error) = done.err().filter(|error| !error.is_unavailable()) {
                tracing::warn!("deleting old events: {error}");
            }
        }
    }

    fn max_bytes(&self) -> u64 {
        u64::from(self.settings.max_mib.get()) << 20
    }

    async fn trim_grown(&self) -> Result<()> {
        let is_due = |_: &_, bytes: &mut usize| *bytes as u64 > self.max_bytes() / TRIM_STEPS;
        let grown: Vec<_> = self.growth.lock().extract_if(is_due).collect();
        for ((team, category), _) in grown {
            if self.store.trim_events(&team, &category, self.max_bytes()).await? {
                let team = &*self.team_name(&team);
                tracing::warn!(team, category, "the oldest events were deleted (events.max_mib)");
            }
        }
        Ok(())
    }

    async fn sweep(&self) -> Result<()> {
        let days = i64::from(self.settings.retention_days.get());
        let (store, oldest) = (&self.store, now() - SignedDuration::from_hours(24 * days));
        for team in store.teams().await?.into_iter().map(|team| team.id) {
            store.forget_events(&team, oldest).await?;
            for category in kind::CATEGORIES.into_iter().chain([Event::category_of(kind::SAMPLES)])
            {
                store.trim_events(&team, category, self.max_bytes()).await?;
            }
            store.forget_deliveries(&team).await?;
            store.forget_usage(&team, Period::Minute, oldest).await?;
            store.forget_usage(&team, Period::Hour, now() - HOURS_KEPT_FOR).await?;
        }
        store.forget_expired_requests().await
    }
}
