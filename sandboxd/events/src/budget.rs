//! Limits how much of the record a guest can fill by itself.

use std::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub burst_bytes: u32,
    pub bytes_per_second: u32,
}

#[derive(Debug)]
pub struct Budget {
    rate: Rate,
    spent: f64,
    at: Instant,
}

impl Budget {
    pub fn new(rate: Rate, now: Instant) -> Self {
        Self { rate, spent: 0.0, at: now }
    }

    pub fn take(&mut self, bytes: usize, now: Instant) -> bool {
        (self.spent, self.at) = (self.spent_at(now), now);
        let fits = self.spent + bytes as f64 <= self.rate.burst_bytes.into();
        self.spent += if fits { bytes as f64 } else { 0.0 };
        fits
    }

    /// Whether it is like a new one.
    pub fn is_full(&self, now: Instant) -> bool {
        self.spent_at(now) == 0.0
    }

    fn spent_at(&self, now: Instant) -> f64 {
        let earned = (now - self.at).as_secs_f64() * f64::from(self.rate.bytes_per_second);
        (self.spent - earned).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_long_wait_earns_only_one_burst() {
        let start = Instant::now();
        let mut budget = Budget::new(Rate { burst_bytes: 10, bytes_per_second: 2 }, start);
        let mut take = |bytes, seconds| budget.take(bytes, start + Duration::from_secs(seconds));
        let taken = [take(10, 0), take(3, 1), take(2, 1), take(11, 99), take(10, 99), take(1, 99)];
        assert_eq!(taken, [true, false, true, false, true, false]);
    }
}
