//! What every part of the daemon uses: its error type, its settings, its metrics and its
//! background tasks.

mod crash_point;
mod error;
mod locks;
mod membership;
mod metrics;
mod settings;
mod tasks;

pub use crash_point::crash_point;
pub use error::{Error, Result, catch_panic};
pub use locks::KeyedLocks;
pub use membership::{Membership, Standalone};
pub use metrics::{GovernorMetrics, Metrics, Stopwatch, set_gauge};
pub use settings::{
    BaseSettings, BuildSettings, Limits, PauseSettings, PoolSettings, SleepSettings, StartSettings,
    seconds,
};
pub use tasks::{Stop, Tasks, rest_after_scan};
