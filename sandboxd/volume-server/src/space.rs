//! Counts by how much a volume grows, and keeps that within the room that the daemon has granted.
//!
//! A volume's size is that of its files and folders, each rounded up to a block, plus a block for
//! each name. It doesn't depend on when the file system allocates blocks, so the count can't drift.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};

use crate::wire::{Grant, Report};

pub const ENTRY_BYTES: u64 = 4096;

pub fn in_blocks(size: u64) -> i64 {
    size.div_ceil(ENTRY_BYTES).saturating_mul(ENTRY_BYTES).try_into().unwrap_or(i64::MAX)
}

#[derive(Debug, Default)]
pub struct Space {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    grant: Option<Grant>,
    /// The growth since the last report, and that in a report which no grant has answered.
    growth: i64,
    unanswered: i64,
    /// The result of a recount, from which the growth is counted, and whether it has been reported.
    size: Option<(i64, bool)>,
    wanted: u64,
    /// Whether `wanted` was in the last report. The next grant then answers it.
    has_reported_want: bool,
}

impl State {
    fn has_room(&self, bytes: i64) -> bool {
        let room = self.grant.map_or(0, |grant| grant.room.try_into().unwrap_or(i64::MAX));
        bytes <= 0 || self.growth.saturating_add(self.unanswered).saturating_add(bytes) <= room
    }
}

impl Space {
    /// If there is too little room, it asks the daemon, and waits while none runs. Only one thread
    /// may call this at a time.
    pub fn check(&self, bytes: i64) -> Result<()> {
        let mut state = self.state.lock();
        if !state.has_room(bytes) {
            state.wanted = bytes.cast_unsigned();
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.wanted > 0);
        }
        if state.has_room(bytes) { Ok(()) } else { Err(Errno::DQUOT) }
    }

    pub fn record(&self, growth: i64) {
        self.state.lock().growth += growth;
    }

    pub fn set_size(&self, bytes: i64) {
        let mut state = self.state.lock();
        (state.size, state.growth, state.unanswered) = (Some((bytes, false)), 0, 0);
    }

    /// Whether a daemon may or may not have stored the last report.
    pub fn is_in_doubt(&self) -> bool {
        self.state.lock().unanswered != 0
    }

    /// A grant confirms that the daemon has stored the last report.
    pub fn grant(&self, grant: Grant) {
        let mut state = self.state.lock();
        (state.grant, state.unanswered) = (Some(grant), 0);
        state.size.take_if(|(_, is_reported)| *is_reported);
        if std::mem::take(&mut state.has_reported_want) {
            state.wanted = 0;
        }
        self.changed.notify_all();
    }

    /// Waits for `interval`, or until a request wants more room.
    pub fn report(&self, interval: Duration) -> Report {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.wanted == 0, interval);
        state.unanswered += std::mem::take(&mut state.growth);
        state.has_reported_want = state.wanted > 0;
        state.size = state.size.map(|(bytes, _)| (bytes, true));
        let size = state.size.map(|(bytes, _)| bytes);
        Report { size, growth: state.unanswered, wanted: state.wanted, orders: 0 }
    }

    pub fn is_reported(&self) -> bool {
        let state = self.state.lock();
        state.growth + state.unanswered == 0 && state.size.is_none()
    }

    /// The volume's size, and how much more it may store.
    pub fn used_and_free(&self) -> (u64, u64) {
        let state = self.state.lock();
        let (used, free) = state.grant.map_or((0, 0), |it| (it.used_bytes, it.free_bytes));
        let growth = state.growth + state.unanswered;
        (used.saturating_add_signed(growth), free.saturating_add_signed(-growth))
    }
}
