//! Gives teams equal shares of the data folder's disk while requests queue up in it.
//!
//! The kernel's own weights need BFQ or a cost model, and either is a setting of the whole host.
//! Its limits need neither, so this sets limits that just keep the disk's queue short.

mod shares;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use sandboxd_jail::{Device, Transfers};

use self::shares::{Budget, limits};
use crate::sample::{CPU_WINDOW, Sample};

/// A disk is congested if it has more requests than this on average, and they take longer than
/// this.
const QUEUE_LENGTH: u32 = 2;
const LATENCY: Duration = Duration::from_millis(2);
/// A smaller request counts as this large.
const REQUEST_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub struct Bandwidth {
    device: Device,
    /// When the device's counters were last read, and what they were.
    read: (Instant, (u64, Duration)),
    budget: Option<Budget>,
}

impl Bandwidth {
    pub fn of(slots: &Path) -> Result<Self> {
        let device = Device::of(slots)?;
        Ok(Self { read: (Instant::now(), device.requests_and_time()?), device, budget: None })
    }

    pub fn share(&mut self, samples: &mut [Sample], now: Instant) -> Result<()> {
        if now < self.read.0 + CPU_WINDOW {
            return Ok(());
        }
        let (requests, time) = self.device.requests_and_time()?;
        let (began, before) = std::mem::replace(&mut self.read, (now, (requests, time)));
        let (requests, time) = (requests.saturating_sub(before.0), time.saturating_sub(before.1));
        let window = now - began;
        let is_congested = time > window * QUEUE_LENGTH
            && time > LATENCY.saturating_mul(requests.try_into().unwrap_or(u32::MAX));

        let has_teams = samples.iter().any(|it| it.member.team != samples[0].member.team);
        let mut allowed = vec![None; samples.len()];
        if has_teams && (is_congested || self.budget.is_some()) {
            let rates: Vec<_> = samples.iter_mut().map(|it| self.rate_of(it, window)).collect();
            self.budget = Budget::next(self.budget, rates.iter().sum(), is_congested);
            let jails: Vec<_> = samples.iter().map(|it| &it.member.team).zip(rates).collect();
            allowed = self.budget.map_or(allowed, |budget| limits(budget.rate, &jails));
        } else {
            self.budget = None;
            samples.iter_mut().for_each(|sample| sample.throttle.counted = None);
        }
        for (sample, limit) in samples.iter_mut().zip(allowed) {
            let limit = limit.filter(|_| !sample.state.is_swapped);
            let rate = limit.map(|bytes| Transfers { bytes, requests: bytes / REQUEST_BYTES });
            if limit != sample.throttle.limit
                && sample.member.jail.limit_transfers(&self.device, rate).is_ok()
            {
                sample.throttle.limit = limit;
            }
        }
        Ok(())
    }

    /// Its counters are read only during congestion, so the first window has no figure.
    fn rate_of(&self, sample: &mut Sample, window: Duration) -> u64 {
        let is_awake = !sample.state.is_swapped;
        let counted = is_awake.then(|| sample.member.jail.transfers(&self.device)).flatten();
        let before = std::mem::replace(&mut sample.throttle.counted, counted);
        counted.zip(before).map_or(0, |(now, before)| {
            let requests = now.requests.saturating_sub(before.requests);
            let bytes = now.bytes.saturating_sub(before.bytes).max(requests * REQUEST_BYTES);
            (u128::from(bytes) * 1000 / window.as_millis()).try_into().unwrap_or(0)
        })
    }
}
