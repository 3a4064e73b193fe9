//! A rate limit that allows bursts, by the generic cell rate algorithm.

use std::time::{Duration, Instant};

/// After a rest, this much time's worth of requests may come at once.
const BURST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Rate {
    interval: Duration,
    /// When all requests so far would have been made at the set rate.
    paid_until: Instant,
}

impl Rate {
    pub fn new(per_second: u32, now: Instant) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, paid_until: now }
    }

    /// Counts one request, or says how long it would have to wait. A refused one isn't counted.
    pub fn take(&mut self, now: Instant) -> Result<(), Duration> {
        let paid_until = self.paid_until.max(now) + self.interval;
        if paid_until > now + BURST {
            return Err(paid_until - (now + BURST));
        }
        self.paid_until = paid_until;
        Ok(())
    }

    /// Counts work that is already done as this many requests.
    pub fn owe(&mut self, requests: u32, now: Instant) {
        self.paid_until = self.paid_until.max(now) + self.interval * requests;
    }

    /// Whether a new one would behave the same.
    pub fn is_rested(&self, now: Instant) -> bool {
        self.paid_until <= now
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_burst_and_the_rate_pass_and_a_refusal_names_the_exact_wait(
            per_second in 1..5_u32,
            gaps in prop::collection::vec(0..200_u64, 0..300),
        ) {
            let start = Instant::now();
            let (mut rate, mut now, mut passed) = (Rate::new(per_second, start), start, 0_u32);
            for gap in gaps {
                now += Duration::from_millis(gap);
                if let Err(wait) = rate.take(now) {
                    prop_assert!(passed >= 10 * per_second);
                    prop_assert!(rate.take(now + wait - Duration::from_nanos(1)).is_err());
                    now += wait;
                    prop_assert!(rate.take(now).is_ok());
                }
                passed += 1;
                prop_assert!(rate.interval * passed <= now - start + BURST);
            }
            prop_assert!(rate.is_rested(now + BURST));
        }
    }
}
