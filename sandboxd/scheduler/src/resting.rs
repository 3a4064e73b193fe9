//! Gives tasks to the paused sandboxes that rest: when somebody asks for one, when one is due, and
//! when the daemon stops. Each task ends by itself once it is not needed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use sandboxd_common::{Error, Result, Stop};
use sandboxd_sandbox::{Resources, Sandbox};
use sandboxd_store::{Due, TeamId, now};
use tokio::time::{Instant, sleep, timeout};

use crate::Scheduler;

/// How long to wait for a sandbox's last task to end, and how often to look.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
const HANDOVER_INTERVAL: Duration = Duration::from_millis(5);
/// A deadline is a time of day, and the host's clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How many sandboxes get tasks at once, when many need one.
const BATCH: u32 = 16;

impl Scheduler {
    /// Finds one of this node's sandboxes, of any team. It has a task for as long as it is held.
    pub async fn find(&self, id: &str) -> Result<Option<Arc<Sandbox>>> {
        let (registry, store) = (&self.services.registry, &self.services.store);
        if let Some(sandbox) = registry.find(id) {
            return Ok(Some(sandbox));
        }
        let _turn = self.loading.lock(id.into()).await;
        let late = Instant::now() + HANDOVER_TIMEOUT;
        let (ownership, record) = loop {
            if let Some(sandbox) = registry.find(id) {
                return Ok(Some(sandbox));
            }
            // With the guard taken first, no task can change the row once it has been read.
            let ownership = registry.take_ownership(id);
            let record = store.sandbox_after_writes(id).await?;
            match (ownership, record.filter(|it| it.node == store.node() && it.can_rest())) {
                (_, None) => return Ok(registry.find(id)),
                (Some(ownership), Some(record)) => break (ownership, record),
                (None, _) if Instant::now() < late => sleep(HANDOVER_INTERVAL).await,
                (None, _) => {
                    return Err(Error::Busy(format!("sandbox {id} is just ending or moving")));
                }
            }
        };
        let is_due = record.due_at().is_some_and(|at| at <= now());
        let sandbox = self.services.spawn_task(ownership, record, Resources::default());
        if is_due {
            // So that the caller doesn't find one whose time has passed.
            sandbox.flush().await;
        }
        Ok(registry.find(id))
    }

    /// Finds a sandbox of this team. Another team's is reported like one that never existed.
    pub async fn of_team(&self, team: &TeamId, id: &str) -> Result<Arc<Sandbox>> {
        match self.find(id).await? {
            Some(sandbox) if sandbox.record().team == *team => Ok(sandbox),
            _ => Err(Error::NotFound(self.services.registry.explain_missing(Some(team), id).await)),
        }
    }

    /// Starts the background work that keeps resting sandboxes' deadlines.
    pub fn watch_deadlines(self: &Arc<Self>) {
        let (tasks, this) = (&self.services.tasks, self.clone());
        tasks.spawn_until_stopped(self.clone().keep_waking_due());
        tasks.spawn(async move {
            if this.services.tasks.stopping().await == Stop::PauseSandboxes
                && let Err(error) = this.hold_timeouts().await
            {
                tracing::error!("some paused sandboxes' timeouts go on counting: {error}");
            }
        });
    }

    async fn keep_waking_due(self: Arc<Self>) {
        let (services, mut was_failing) = (&self.services, false);
        services.tasks.serving().await;
        let mut is_indexed = false;
        loop {
            let pass = async {
                if !is_indexed {
                    services.store.index_deadlines().await?;
                    is_indexed = true;
                }
                self.wake_due().await
            };
            let next = pass.await;
            if let Some(error) = next.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!("looking for paused sandboxes that have expired: {error}");
            }
            was_failing = next.is_err();
            let wait = next
                .map_or(RETRY_DELAY, |at| now().duration_until(at).try_into().unwrap_or_default());
            let _ = timeout(wait, services.registry.deadlines_changed.notified()).await;
        }
    }

    /// Gives a task to each sandbox that is due, and returns when to look again. One that has a
    /// task already doesn't rest while it is due.
    async fn wake_due(&self) -> Result<Timestamp> {
        let (mut after, until) = (Due::default(), now() + LONGEST_SLEEP);
        let mut result = Ok(());
        loop {
            let mut batch = self.services.store.due_sandboxes(&after, until, BATCH).await?;
            let later = batch.split_off(batch.partition_point(|due| due.at <= now()));
            let found = join_all(batch.iter().map(|due| self.find(&due.id))).await;
            result = found.into_iter().fold(result, |all, one| all.and(one.map(drop)));
            match batch.pop() {
                Some(last) if later.is_empty() => after = last,
                _ => return result.map(|()| later.first().map_or(until, |due| due.at)),
            }
        }
    }

    /// A task that starts while the daemon stops makes its sandbox's timeout stand still, and ends.
    async fn hold_timeouts(&self) -> Result<()> {
        let mut after = String::new();
        loop {
            let mut ids = self.services.store.timing_out_while_paused(&after, BATCH).await?;
            let hold = async |id: &String| {
                if let Some(sandbox) = self.find(id).await? {
                    sandbox.flush().await;
                }
                Ok::<_, Error>(())
            };
            join_all(ids.iter().map(hold)).await.into_iter().collect::<Result<()>>()?;
            match ids.pop() {
                Some(last) => after = last,
                None => return Ok(()),
            }
        }
    }
}
