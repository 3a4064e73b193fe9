//! A bandwidth limit that any number of connections can share.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// After an idle period, this much time's worth of bytes may pass at once.
const BURST: Duration = Duration::from_millis(100);

/// Smaller packets are charged as this size, because they cost as much work.
const MIN_BYTES: usize = 1024;

pub struct Throttle {
    bytes_per_second: f64,
    /// When everything so far would have been sent at the set rate.
    paid_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(mbit_per_second: u32) -> Self {
        Self {
            bytes_per_second: f64::from(mbit_per_second) * 125_000.0,
            paid_until: Instant::now().into(),
        }
    }

    pub async fn acquire(&self, bytes: usize) {
        // A loop over a socket that is never empty would otherwise keep its thread.
        tokio::task::coop::consume_budget().await;
        let now = Instant::now();
        let wait = self.reserve(bytes.max(MIN_BYTES), now);
        if !wait.is_zero() {
            tokio::time::sleep_until(now + wait).await;
        }
    }

    fn reserve(&self, bytes: usize, now: Instant) -> Duration {
        let mut paid_until = self.paid_until.lock();
        *paid_until =
            now.max(*paid_until) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        paid_until.saturating_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pause_earns_only_one_burst() {
        let throttle = Throttle::new(8);
        let later = Instant::now() + Duration::from_secs(60);
        assert_eq!(throttle.reserve(100_000, later), Duration::ZERO);
        assert_eq!(throttle.reserve(2_000_000, later), Duration::from_secs(2));
    }
}
