//! Collects events in memory, and writes them in batches.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use parking_lot::{Mutex, RwLock};
use sandboxd_common::Membership;
use sandboxd_store::{Event, Result, Store, TeamId};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::budget::{Budget, Rate};
use crate::meter::Meter;
use crate::{Settings, asker, kind};

/// A crash of the daemon loses at most the events of this long.
const WRITE_DELAY: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// What may wait while the database is down. Sandboxes' lives get twice as much.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// All guests of one team together can't fill the queue.
const TEAM_RATE: Rate = Rate { burst_bytes: 8 << 20, bytes_per_second: 1 << 20 };
/// SQLite's other writers wait for one batch.
const BATCH: usize = 200;

#[derive(Debug)]
pub struct Recorder {
    pub settings: Settings,
    pub(crate) store: Store,
    pub(crate) meter: Arc<Mutex<Meter>>,
    /// By team and category, what has been written since that was last trimmed.
    pub(crate) growth: Mutex<HashMap<(TeamId, String), usize>>,
    /// Notified when there may be something for webhooks.
    pub(crate) written: Notify,
    queue: Mutex<Queue>,
    has_work: Notify,
    writing: tokio::sync::Mutex<()>,
    team_names: RwLock<HashMap<TeamId, Arc<str>>>,
}

#[derive(Debug, Default)]
struct Queue {
    events: VecDeque<(Event, usize)>,
    bytes: usize,
    latest: Timestamp,
    lost: u64,
    /// By team and sandbox. The one for a whole team names no sandbox.
    budgets: HashMap<(TeamId, Option<String>, Rate), Budget>,
    /// By sandbox, how many events its guest has caused beyond its budget.
    unrecorded: HashMap<(TeamId, String), u64>,
}

impl Recorder {
    pub fn new(store: Store, settings: Settings) -> Arc<Self> {
        let (meter, growth, written, queue, has_work, writing, team_names) = Default::default();
        Arc::new(Self {
            settings,
            store,
            meter,
            growth,
            written,
            queue,
            has_work,
            writing,
            team_names,
        })
    }

    /// Records something that the current request has done.
    pub fn record(&self, team: &TeamId, sandbox_id: &str, kind: &str, data: Value) {
        self.add(Event::new(team, sandbox_id, kind, data).by(asker()));
    }

    pub fn add(&self, mut event: Event) {
        self.log(&event);
        let (bytes, mut queue) = (event.bytes(), self.queue.lock());
        let limit = MAX_WAITING_BYTES << u8::from(event.category() == kind::LIFECYCLE);
        if queue.bytes + bytes > limit {
            queue.lost += 1;
            return;
        }
        // Their times give their order.
        event.at = event.at.max(queue.latest + SignedDuration::from_micros(1));
        (queue.latest, queue.bytes) = (event.at, queue.bytes + bytes);
        queue.events.push_back((event, bytes));
        self.has_work.notify_one();
    }

    /// For what a guest can cause as often as it likes. The event stands for `count` such things.
    pub(crate) fn add_within(&self, rate: Rate, event: Event, count: u64) {
        let (now, mut queue) = (Instant::now(), self.queue.lock());
        let limits = [(Some(event.sandbox_id.clone()), rate), (None, TEAM_RATE)];
        let fits = limits.into_iter().all(|(sandbox, rate)| {
            let budget = queue.budgets.entry((event.team.clone(), sandbox, rate));
            budget.or_insert_with(|| Budget::new(rate, now)).take(event.bytes(), now)
        });
        drop(queue);
        match fits {
            true => self.add(event),
            false => self.note_unrecorded(event.team, event.sandbox_id, count),
        }
    }

    pub(crate) fn note_unrecorded(&self, team: TeamId, sandbox_id: String, count: u64) {
        let mut queue = self.queue.lock();
        let total = queue.unrecorded.entry((team, sandbox_id)).or_default();
        *total = total.saturating_add(count);
    }

    /// Returns once all that has been recorded so far is in the database.
    pub async fn flush(&self) -> Result<()> {
        let _turn = self.writing.lock().await;
        let mut left = self.queue.lock().events.len();
        while left > 0 {
            let count = left.min(BATCH);
            let batch: Vec<_> =
                self.queue.lock().events.iter().take(count).map(|it| it.0.clone()).collect();
            self.store.add_events(&batch).await?;
            let (queue, growth) = (&mut *self.queue.lock(), &mut self.growth.lock());
            for (event, bytes) in queue.events.drain(..count) {
                queue.bytes -= bytes;
                *growth.entry((event.team.clone(), event.category().into())).or_default() += bytes;
            }
            left -= count;
            self.written.notify_one();
        }
        Ok(())
    }

    /// It never returns.
    pub async fn keep_writing(self: Arc<Self>, membership: Arc<dyn Membership>) {
        let write = async {
            let mut was_failing = false;
            loop {
                if !was_failing {
                    self.has_work.notified().await;
                }
                sleep(if was_failing { RETRY_DELAY } else { WRITE_DELAY }).await;
                let written = self.flush().await;
                if let (Err(error), false) = (&written, was_failing) {
                    tracing::warn!("events wait in memory: {error}");
                }
                was_failing = written.is_err();
            }
        };
        let tidy = async {
            loop {
                sleep(TIDY_INTERVAL).await;
                self.tidy();
                // What can't be written now is added to the next.
                let _ = self.flush_usage().await;
            }
        };
        tokio::join!(write, tidy, self.keep_forgetting(&*membership));
    }

    /// For when the daemon stops.
    pub async fn close(&self) {
        self.tidy();
        if let Err(error) = self.flush().await.and(self.flush_usage().await) {
            tracing::error!("the last events are lost: {error}");
        }
    }

    fn tidy(&self) {
        let (now, mut queue) = (Instant::now(), self.queue.lock());
        queue.budgets.retain(|_, budget| !budget.is_full(now));
        let (lost, unrecorded) =
            (std::mem::take(&mut queue.lost), std::mem::take(&mut queue.unrecorded));
        drop(queue);
        if lost > 0 {
            tracing::error!(lost, "events are lost, since the database doesn't take them");
        }
        for ((team, id), count) in unrecorded {
            self.add(Event::new(&team, &id, kind::DROPPED, json!({"count": count})));
        }
    }

    /// For the daemon's log. It is the team's id until [`Self::note_team`] has told its name.
    pub fn team_name(&self, team: &TeamId) -> Arc<str> {
        self.team_names.read().get(team).cloned().unwrap_or_else(|| team.as_str().into())
    }

    pub fn note_team(&self, team: &TeamId, name: &str) {
        if !self.team_names.read().contains_key(team) {
            self.team_names.write().insert(team.clone(), name.into());
        }
    }

    /// OTLP exports this. It leaves out what users have written, which may hold passwords.
    fn log(&self, event: &Event) {
        let public = || {
            let mut data = event.details.data.as_object().cloned().unwrap_or_default();
            data.retain(|name, _| !["command", "code", "sandbox_metadata"].contains(&&**name));
            Value::Object(data).to_string()
        };
        if event.kind != kind::SAMPLES {
            tracing::debug!(
                target: "events",
                team = &*self.team_name(&event.team),
                id = event.sandbox_id,
                key = event.details.key.as_ref().map(|key| &key.id),
                data = public(),
                "{}",
                event.kind
            );
        }
    }
}
