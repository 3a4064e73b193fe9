//! The background work that reads teams' quotas from the database, writes what they store here, and
//! reads what they store on other nodes. No limit waits for the database on account of these.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_common::{Result, rest_after_scan};
use sandboxd_store::{SnapshotCount, StoredElsewhere, TeamId};
use tokio::time::{Instant, sleep};

use crate::Admission;
use crate::measure::Folders;

const INTERVAL: Duration = Duration::from_secs(1);

impl Admission {
    /// Reads the quotas and the last counts of stored bytes, and keeps both fresh from then on.
    pub async fn start(self: &Arc<Self>, folders: Folders) -> Result<()> {
        self.read_quotas().await?;
        for (team, count) in self.store.snapshot_counts().await? {
            self.storage.space.lock().of_mut(&team).snapshots = count;
        }
        self.tasks.spawn_until_stopped(self.clone().keep_measuring(folders));
        self.tasks.spawn_until_stopped(self.clone().keep_refreshing());
        if self.membership.has_peers() {
            // The clock may have been set back since the last daemon made its claims.
            self.store.release_claims(u64::MAX, &[]).await?;
            self.tasks.spawn_until_stopped(self.claims.clone().keep_releasing(self.store.clone()));
        }
        Ok(())
    }

    async fn keep_refreshing(self: Arc<Self>) {
        let (mut written, mut bucket_due, mut was_failing) =
            (HashMap::new(), Instant::now(), false);
        loop {
            let mut outcome = self.read_quotas().await.and(self.write_storage(&mut written).await);
            if self.membership.has_peers() {
                outcome = outcome.and(self.read_storage(&mut bucket_due).await);
            }
            if let Some(error) = outcome.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!("keeping teams' quotas up to date: {error}");
            }
            was_failing = outcome.is_err();
            sleep(INTERVAL).await;
        }
    }

    /// Writes the rows that differ from those last `written`, by a MiB or in their counts.
    async fn write_storage(
        &self,
        written: &mut HashMap<TeamId, (u64, SnapshotCount)>,
    ) -> Result<()> {
        let teams = self.storage.space.lock().teams.clone();
        for (team, used) in teams {
            let row = (used.here().div_ceil(1 << 20), used.snapshots);
            if written.get(&team) != Some(&row) {
                self.store.put_storage(&team, used.here(), used.snapshots).await?;
                written.insert(team, row);
            }
        }
        Ok(())
    }

    async fn read_storage(&self, bucket_due: &mut Instant) -> Result<()> {
        let began = Instant::now();
        if began >= *bucket_due && self.membership.is_leader() {
            let counted = self.store.count_bucket().await;
            *bucket_due = began + rest_after_scan(began.elapsed());
            counted?;
        }
        let stored = self.store.stored_elsewhere().await?;
        let each = |of: fn(&StoredElsewhere) -> u64| {
            stored.iter().map(|(team, stored)| (team.clone(), of(stored))).collect()
        };
        let mut space = self.storage.space.lock();
        space.set_for_all(each(|it| it.on_nodes), |it| &mut it.on_other_nodes);
        space.set_for_all(each(|it| it.in_bucket), |it| &mut it.in_bucket_alone);
        Ok(())
    }
}
