//! Adds up what each team uses. The sums change only when a sandbox starts or stops, so they are
//! exact however short its life.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use sandboxd_store::{Period, TeamId, Usage};

#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub running: HashMap<TeamId, Running>,
    /// By the start of the minute.
    pub unwritten: HashMap<(Timestamp, TeamId), Usage>,
}

/// A team's running sandboxes together.
#[derive(Debug, Default)]
pub(crate) struct Running {
    size: [u64; 3],
    counted_until: Timestamp,
}

impl Meter {
    pub fn minute(&mut self, team: &TeamId, time: Timestamp) -> &mut Usage {
        self.unwritten.entry((Period::Minute.start(time), team.clone())).or_default()
    }

    /// Counts the team's time until `now`, and then changes what it has running.
    pub fn change(&mut self, team: &TeamId, now: Timestamp, change: impl Fn(u64, usize) -> u64) {
        let Running { size, counted_until } = self.running.remove(team).unwrap_or_default();
        let [count, vcpus, mib] = size;
        // After a jump of the clock, no more than an hour is made up for.
        let mut from = counted_until.max(now - SignedDuration::from_hours(1));
        while count > 0 && from < now {
            let until = now.min(Period::Minute.start(from) + SignedDuration::from_mins(1));
            let millis = (until.as_millisecond() - from.as_millisecond()).unsigned_abs();
            self.minute(team, from).add(&Usage {
                most_running: count,
                sandbox_millis: count * millis,
                vcpu_millis: vcpus * millis,
                memory_mib_millis: mib * millis,
                ..Usage::default()
            });
            from = until;
        }
        let size: [u64; 3] = std::array::from_fn(|index| change(size[index], index));
        if size[0] > 0 {
            self.minute(team, now).add(&Usage { most_running: size[0], ..Usage::default() });
            self.running.insert(team.clone(), Running { size, counted_until: now });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_counted_in_the_minute_that_it_has_passed_in() {
        let (mut meter, team) = (Meter::default(), TeamId::default());
        let at = |second| Timestamp::from_second(second).unwrap();
        for (second, sign) in [(50, 1), (55, 1), (70, -1), (130, -1)] {
            let change =
                |sum: u64, index: usize| sum.wrapping_add_signed(sign * [1, 2, 512][index]);
            meter.change(&team, at(second), change);
        }
        let minutes = [0, 60, 120].map(|second| meter.unwritten[&(at(second), team.clone())]);
        assert_eq!(minutes.map(|it| it.vcpu_millis / 2000), [15, 70, 10]);
        assert_eq!(minutes.map(|it| it.most_running), [2, 2, 1]);
        assert!(meter.running.is_empty());
    }
}
