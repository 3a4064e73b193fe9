//! The time of day. Every deadline of a sandbox is measured by it.

use jiff::Timestamp;

/// The current time, as precisely as the database keeps it.
pub fn now() -> Timestamp {
    #[cfg(feature = "paused-clock")]
    if let Some(now) = paused::now() {
        return now;
    }
    Timestamp::from_microsecond(Timestamp::now().as_microsecond())
        .expect("it came from a timestamp")
}

/// For simulations only.
#[cfg(feature = "paused-clock")]
pub mod paused {
    use std::cell::Cell;

    use jiff::Timestamp;
    use tokio::time::Instant;

    thread_local!(static ORIGIN: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) });

    /// Sets the time of day on this thread, and makes it follow tokio's clock, which a test can
    /// pause.
    pub fn follow_tokio(now: Timestamp) {
        ORIGIN.set(Some((now, Instant::now())));
    }

    pub(super) fn now() -> Option<Timestamp> {
        ORIGIN.get().map(|(time, instant)| time + instant.elapsed())
    }
}
