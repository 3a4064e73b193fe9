//! When to try a step again that no caller waits for. Each failure doubles the delay, and room that
//! is made in the data folder cuts it short.

use std::future::pending;
use std::time::Duration;

use sandboxd_admission::Admission;
use sandboxd_common::Error;
use tokio::time::{Instant, sleep};

const FIRST_DELAY: Duration = Duration::from_secs(5);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// A quota refuses a save before anything is written, and only a new attempt shows that it has
/// room.
const LONGEST_QUOTA_DELAY: Duration = Duration::from_secs(15);
const ROOM_INTERVAL: Duration = Duration::from_secs(1);
/// Less than this comes and goes with the database's log.
const LEAST_NEW_ROOM: u64 = 8 << 20;

#[derive(Debug)]
pub struct Backoff {
    /// The time of the next attempt.
    pub at: Instant,
    /// None if the last attempt didn't fail.
    delay: Option<Duration>,
    lacks_room: bool,
    /// The most free bytes with which the step has failed. Others' failed saves free and fill the
    /// disk by turns, so only more than this is a reason to try early.
    too_little_room: u64,
}

fn room(admission: &Admission) -> u64 {
    admission.free_disk_bytes().unwrap_or(0)
}

impl Backoff {
    /// The first attempt is due at once.
    pub fn new() -> Self {
        Self { at: Instant::now(), delay: None, lacks_room: false, too_little_room: 0 }
    }

    pub fn has_failed(&self) -> bool {
        self.delay.is_some()
    }

    pub fn note_failure(&mut self, error: &Error, admission: &Admission) {
        let longest = match error {
            Error::OverQuota(_) => LONGEST_QUOTA_DELAY,
            _ => LONGEST_DELAY,
        };
        let delay = self.delay.map_or(FIRST_DELAY, |last| (last * 2).min(longest));
        (self.at, self.delay) = (Instant::now() + delay, Some(delay));
        self.lacks_room = matches!(error, Error::DiskFull(_) | Error::OverQuota(_));
        self.too_little_room = self.too_little_room.max(room(admission));
    }

    /// Resolves when room has been made for a step that lacked it, and makes that step due.
    pub async fn room_made(&mut self, admission: &Admission) {
        if !self.lacks_room {
            return pending().await;
        }
        while room(admission) < self.too_little_room.saturating_add(LEAST_NEW_ROOM) {
            sleep(ROOM_INTERVAL).await;
        }
        (self.at, self.lacks_room) = (Instant::now(), false);
    }
}
