//! What the clients have been promised. A call that failed, or was cut short, may have had its
//! effect or not, so it can only weaken a promise.

use std::collections::BTreeSet;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::world::Data;

#[derive(Clone, Debug, Default)]
pub struct Promises {
    pub id: String,
    /// What its guest must hold.
    pub data: Data,
    /// The entries that its spec's `allow_out` and metadata must have.
    pub labels: BTreeSet<String>,
    /// Its timeout may not end it before this. With none, its timeout only pauses it.
    pub lives_until: Option<Timestamp>,
    /// How long it is kept while paused.
    pub retention_seconds: Option<u32>,
    /// Whether its owner has paused it, and nobody has tried to resume it since.
    pub is_paused: bool,
    pub may_be_killed: bool,
    pub is_killed: bool,
    /// While a rollback is under way, a write may or may not last.
    pub is_rolling_back: bool,
    pub calls_in_flight: u32,
    pub calls_begun: u32,
}

#[derive(Debug, Default)]
pub struct Model {
    pub sandboxes: Mutex<Vec<Promises>>,
    /// Each named snapshot, and what it must hold.
    pub snapshots: Mutex<Vec<(String, Data)>>,
    /// How many creates and forks are under way.
    pub creates_in_flight: Mutex<u32>,
    /// Whether the end of a daemon has cut one short, which may leave a sandbox that nobody knows.
    pub may_have_strays: Mutex<bool>,
}

impl Model {
    pub fn with<T>(&self, index: usize, change: impl FnOnce(&mut Promises) -> T) -> T {
        change(&mut self.sandboxes.lock()[index])
    }

    pub fn note_daemon_end(&self) {
        *self.may_have_strays.lock() |= *self.creates_in_flight.lock() > 0;
    }

    pub fn forget_calls_in_flight(&self) {
        *self.creates_in_flight.lock() = 0;
        for promises in self.sandboxes.lock().iter_mut() {
            (promises.calls_in_flight, promises.is_rolling_back) = (0, false);
        }
    }
}

impl Promises {
    /// A call that may bring its deadline forward to `time`.
    pub fn may_end_at(&mut self, time: Timestamp) {
        self.lives_until = self.lives_until.map(|promised| promised.min(time));
    }
}
