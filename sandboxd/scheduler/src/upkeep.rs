//! The background work that removes what sandboxes leave behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use sandboxd_common::Result;
use sandboxd_store::now;
use sandboxd_templates::Templates;
use tokio::time::{sleep, timeout};

use crate::Scheduler;

/// How long, and for how many sandboxes, the reason for their end is kept.
const ENDED_KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);
const ENDED_KEPT: u32 = 10_000;
const FORGET_INTERVAL: Duration = Duration::from_secs(60);
/// Gives whoever has just released an artifact the time to drop it.
const COLLECT_DELAY: Duration = Duration::from_millis(200);
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);

impl Scheduler {
    /// Collects the garbage among snapshots and templates. It never returns.
    pub async fn keep_collecting(self: Arc<Self>, templates: Arc<Templates>, image_idle: Duration) {
        loop {
            let began = Instant::now();
            let expired = self.unname_expired().await;
            let snapshots = self.collect_snapshots(image_idle).await;
            if let Err(error) = expired.and(snapshots).and(templates.collect().await) {
                tracing::warn!("removing unused snapshots and templates: {error}");
            }
            // The first pass reads all that is stored, and so does one after a name is deleted.
            let rest = (began.elapsed() * 10).clamp(COLLECT_DELAY, COLLECT_INTERVAL);
            let _ = timeout(COLLECT_INTERVAL, self.services.artifacts.released.notified()).await;
            sleep(rest).await;
        }
    }

    async fn unname_expired(&self) -> Result<()> {
        let teams = self.services.store.unname_expired().await?;
        teams.iter().for_each(|team| self.services.artifacts.release_snapshots_of(team));
        Ok(())
    }

    pub async fn collect_snapshots(&self, image_idle: Duration) -> Result<()> {
        // After a write that only seemed to fail, a row refers to another snapshot than its
        // sandbox's task does, until the task has written it again.
        let of_tasks = || {
            let records = self.services.registry.all().into_iter().map(|it| it.record());
            records.filter_map(|record| Some(record.base.clone()?.snapshot)).collect()
        };
        self.services.artifacts.collect_snapshots(image_idle, of_tasks).await
    }

    /// Deletes the rows of sandboxes that ended long ago. It never returns.
    pub async fn keep_forgetting_ended(self: Arc<Self>) {
        let store = &self.services.store;
        loop {
            let forgotten = match self.services.membership.is_leader() {
                true => store.forget_ended(now() - ENDED_KEPT_FOR, ENDED_KEPT).await,
                false => Ok(()),
            };
            if let Err(error) = forgotten.and(store.reclaim_space().await) {
                tracing::warn!("forgetting ended sandboxes: {error}");
            }
            sleep(FORGET_INTERVAL).await;
        }
    }
}
