//! Decides how fast each jail may use a congested disk. It has no I/O. All rates are in bytes for
//! each second.

use std::collections::HashMap;
use std::hash::Hash;

/// No team and no jail is held below these.
const LEAST_FOR_TEAM: u64 = 8 << 20;
const LEAST_FOR_JAIL: u64 = 1 << 20;

/// What all jails together may use. As with TCP's window, it shrinks while the disk is congested
/// and grows while it is not, so the disk's speed needn't be known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub rate: u64,
    /// The most that the jails have used since the congestion began.
    peak: u64,
}

impl Budget {
    /// Returns `None` when no limit is needed. It never halves what the jails have reached, since a
    /// distant disk is slow to answer however little it is asked.
    pub fn next(last: Option<Self>, used: u64, is_congested: bool) -> Option<Self> {
        if !is_congested {
            let Self { rate, peak } = last?;
            return (rate < 2 * peak)
                .then_some(Self { rate: rate + rate / 8, peak: peak.max(used) });
        }
        // If they fall far short of the budget, the disk itself has become slower.
        let last = last.filter(|last| used > last.rate / 2);
        let (rate, peak) = last.map_or((used, used), |it| (it.rate.min(used), it.peak.max(used)));
        (peak > LEAST_FOR_TEAM).then_some(Self { rate: (rate - rate / 5).max(peak / 2), peak })
    }
}

/// Takes each jail's team and use, and gives each jail's limit. Teams get equal parts of the
/// budget, and a team's jails get equal parts of that. What one leaves goes to the others.
pub fn limits<T: Eq + Hash>(budget: u64, jails: &[(T, u64)]) -> Vec<Option<u64>> {
    let mut teams = HashMap::<_, Vec<u64>>::new();
    for (team, used) in jails {
        teams.entry(team).or_default().push(*used);
    }
    let totals = teams.values().map(|jails| jails.iter().sum()).collect();
    let for_team = fair_share(budget, totals).max(LEAST_FOR_TEAM);
    // A team that others have pushed aside seems light, and would flood the disk if it were let go.
    let heavy = teams.into_iter().filter(|(_, jails)| jails.iter().sum::<u64>() > for_team / 8);
    let for_jail: HashMap<_, _> = heavy
        .map(|(team, jails)| (team, fair_share(for_team, jails).max(LEAST_FOR_JAIL)))
        .collect();
    jails.iter().map(|(team, _)| for_jail.get(team).copied()).collect()
}

/// The most that any one may have. Those that use nearly as much, or nearly as much as the
/// heaviest, are taken to want more.
fn fair_share(mut left: u64, mut used: Vec<u64>) -> u64 {
    used.sort_unstable();
    let heaviest = used.last().copied().unwrap_or(0);
    for (used, count) in used.iter().zip((2..=used.len() as u64).rev()) {
        let share = left / count;
        if *used >= share.min(heaviest) / 4 * 3 {
            return share;
        }
        left -= used;
    }
    left
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Runs a disk that serves all jails alike, and returns what each team gets in the end.
    fn settle(capacity: u64, wants: &[(usize, u64)]) -> [u64; 3] {
        let (mut budget, mut allowed, mut got) = (None, vec![None; wants.len()], [0; 3]);
        for round in 0..200 {
            let asked =
                wants.iter().zip(&allowed).map(|(it, limit)| it.1.min(limit.unwrap_or(it.1)));
            let asked: Vec<_> = asked.collect();
            let total: u64 = asked.iter().sum();
            let served =
                asked.iter().map(|&rate| (rate >> 10) * capacity / (total.max(capacity) >> 10));
            let jails: Vec<_> = wants.iter().map(|it| it.0).zip(served).collect();
            budget = Budget::next(budget, jails.iter().map(|it| it.1).sum(), total > capacity);
            allowed = budget.map_or(vec![None; wants.len()], |it| limits(it.rate, &jails));
            for (team, used) in jails.into_iter().filter(|_| round >= 100) {
                got[team] += used / 100;
            }
        }
        got
    }

    proptest! {
        #[test]
        fn teams_get_equal_parts_however_many_jails_they_have(
            capacity in 100 * MIB..3000 * MIB,
            counts in vec(1..20_usize, 2..=3),
        ) {
            let teams = counts.iter().enumerate();
            let wants: Vec<_> = teams.flat_map(|(team, &count)| vec![(team, capacity); count]).collect();
            let (got, share) = (settle(capacity, &wants), capacity / counts.len() as u64);
            for got in &got[..counts.len()] {
                prop_assert!((share * 3 / 4..share * 5 / 4).contains(got), "{got} of {share}");
            }
        }

        #[test]
        fn a_light_team_gets_what_it_asks_and_the_rest_is_used(
            capacity in 100 * MIB..3000 * MIB,
            count in 1..20_usize,
        ) {
            let wants = [vec![(0, capacity / 10)], vec![(1, capacity); count]].concat();
            let [light, heavy, _] = settle(capacity, &wants);
            prop_assert!(light > capacity / 11 && heavy > capacity * 2 / 3, "{light} and {heavy}");
        }
    }

    #[test]
    fn a_disk_that_always_seems_congested_keeps_half_of_its_speed() {
        let mut budget = Budget::next(None, 400 * MIB, true);
        for _ in 0..50 {
            budget = Budget::next(budget, budget.unwrap().rate, true);
        }
        assert_eq!(budget.unwrap().rate, 200 * MIB);
        assert_eq!((0..20).fold(budget, |budget, _| Budget::next(budget, 0, false)), None);
    }
}
