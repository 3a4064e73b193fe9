//! Gives each team the same share of a busy host's CPU, however many sandboxes it keeps busy.
//!
//! A jail's cgroup exists before its team is known, so teams can't have cgroups of their own. The
//! busy jails of a team divide one jail's weight among them instead.

use std::collections::HashMap;

use crate::sample::Sample;

pub fn share_cpu(samples: &[Sample]) {
    let is_busy = |sample: &Sample| sample.idle_since.is_none() && !sample.state.is_swapped;
    let mut busy = HashMap::<_, u32>::new();
    for sample in samples {
        let weight = if is_busy(sample) { sample.member.jail.cpu_weight() } else { 0 };
        *busy.entry(&sample.member.team).or_default() += weight;
    }
    for sample in samples {
        let divisor = if busy.len() > 1 && is_busy(sample) { busy[&sample.member.team] } else { 1 };
        // This fails only for a jail that is being removed.
        let _ = sample.member.jail.divide_cpu_weight(divisor);
    }
}
