//! Gives each team the same share of a busy host's CPU, however many sandboxes it keeps busy.
//!
//! A jail's cgroup exists before its team is known, so teams can't have cgroups of their own. The
//! busy jails of a team divide one jail's weight among them instead.
//!
//! Weights share out time, but a thread that wakes must still wait for the end of a time slice. So
//! a team that has most of the CPU runs in the kernel's idle class, where it yields at once. It
//! leaves that class as soon as others take its share.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sandboxd_jail::CpuShare;
use sandboxd_store::TeamId;

use crate::sample::Sample;

/// A team starts to yield when it has more than the first part of what all jails use, and stops
/// below the second. The kernel's own work, such as for a disk, can leave them far less than all.
const YIELD_PERCENT: (u64, u64) = (60, 40);
/// Whoever took a yielding team's share has most of the CPU for that reason alone. So weights get
/// this long to even things out before another team is made to yield.
const SETTLE_TIME: Duration = Duration::from_secs(2);
/// A jail that yields can get next to nothing for a while, though it wants more.
const STAYS_BUSY: Duration = Duration::from_secs(2);
const BUSY_PERCENT: u64 = 50;

#[derive(Debug)]
pub struct CpuShares {
    cores: u64,
    yielding: Option<TeamId>,
    yield_ended: Option<Instant>,
}

#[derive(Debug, Default)]
struct TeamUse {
    busy_weight: u32,
    millicores: u64,
}

impl CpuShares {
    pub fn new(cores: usize) -> Self {
        Self { cores: cores as u64, yielding: None, yield_ended: None }
    }

    /// Returns whether several teams are on a host whose CPU is busy, or one of them yields.
    pub fn share(&mut self, samples: &[Sample], now: Instant) -> bool {
        let is_busy = |sample: &Sample| sample.idle_since.is_none() && !sample.state.is_swapped;
        let mut teams = HashMap::<_, TeamUse>::new();
        for sample in samples {
            let team = teams.entry(&sample.member.team).or_default();
            team.millicores += sample.millicores;
            if is_busy(sample) {
                team.busy_weight += sample.member.jail.cpu_weight();
            }
        }
        let (has_teams, least) = (teams.len() > 1, self.cores * 10 * BUSY_PERCENT);
        let used: u64 = teams.values().map(|team| team.millicores).sum();
        let percent_of =
            |team| teams.get(team).map_or(0, |it| it.millicores * 100 / used.max(least));
        let yielding = match &self.yielding {
            _ if !has_teams => None,
            Some(team) => (percent_of(team) > YIELD_PERCENT.1).then_some(team),
            None if self.yield_ended.is_some_and(|at| now < at + SETTLE_TIME) => None,
            None => teams.keys().copied().find(|team| percent_of(team) > YIELD_PERCENT.0),
        }
        .cloned();
        for sample in samples {
            let team = &sample.member.team;
            let share = if yielding.as_ref() == Some(team) && now < sample.ran_at + STAYS_BUSY {
                CpuShare::Spare
            } else if has_teams && is_busy(sample) {
                CpuShare::DividedBy(teams[team].busy_weight.max(1))
            } else {
                CpuShare::DividedBy(1)
            };
            // This fails only for a jail that is being removed.
            let _ = sample.member.jail.set_cpu_share(share);
        }
        if self.yielding.is_some() && yielding.is_none() {
            self.yield_ended = Some(now);
        }
        self.yielding = yielding;
        has_teams && (used > least || self.yielding.is_some())
    }
}
