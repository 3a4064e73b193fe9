//! Pauses the sandboxes of suspended teams, and deletes all that removed teams have. The operator's
//! command only changes the team's row, so each node looks for such rows.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sandboxd_common::{Error, Result};
use sandboxd_store::{TeamId, TeamRecord, TeamState};
use tokio::time::sleep;

use crate::Scheduler;

const INTERVAL: Duration = Duration::from_secs(1);
const KILL_BATCH: u32 = 16;

impl Scheduler {
    /// It never returns.
    pub async fn keep_stopping_teams(self: Arc<Self>, cancel_builds: impl Fn(&TeamId)) {
        self.services.tasks.serving().await;
        let mut was_failing = false;
        loop {
            // While the database is down, others say so.
            let teams = self.services.store.inactive_teams().await.unwrap_or_default();
            teams.iter().for_each(|team| cancel_builds(&team.id));
            let done = join_all(teams.iter().map(|team| self.stop_team(team))).await;
            let failure = teams.iter().zip(done).find_map(|(team, done)| Some((team, done.err()?)));
            if let Some((team, error)) = failure.as_ref().filter(|_| !was_failing) {
                tracing::warn!(team = team.name, "stopping the team's sandboxes: {error}");
            }
            was_failing = failure.is_some();
            sleep(INTERVAL).await;
        }
    }

    async fn stop_team(&self, team: &TeamRecord) -> Result<()> {
        let (services, id) = (&self.services, &team.id);
        if team.state == TeamState::Suspended {
            let mut running = services.registry.all();
            running.retain(|it| it.record().team == *id && !it.record().seems_paused());
            return join_all(running.iter().map(|it| it.suspend())).await.into_iter().collect();
        }
        let kill = async |id: &String| match self.find(id).await? {
            Some(sandbox) => sandbox.kill().await,
            None => Err(Error::Busy(format!("sandbox {id} is just ending or moving"))),
        };
        loop {
            let batch = services.store.own_sandboxes_of(id, KILL_BATCH).await?;
            if batch.is_empty() {
                break;
            }
            join_all(batch.iter().map(kill)).await.into_iter().collect::<Result<()>>()?;
        }
        if services.store.purge_team(id).await? {
            services.artifacts.release_snapshots_of(id);
            tracing::info!(team = team.name, "removed the team");
        }
        Ok(())
    }
}
