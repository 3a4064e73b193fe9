//! The daemon and the pager both measure a node's lease with this clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time since the host started, with any that it was suspended for. Processes share it.
pub(crate) fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("it is not negative")
}
