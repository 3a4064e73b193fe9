//! What a node knows of the others, with no I/O.
//!
//! Nodes seldom join, leave or drain, and every node reads each such change. Leases and loads change
//! all the time, so a node reads only a few of those at each refresh: its own, those of the nodes
//! that follow it by name, whose failure it thereby notices, and some others in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use sandboxd_store::{NodeChanges, NodeRecord};

const WATCHED: usize = 4;
const SAMPLED: usize = 8;

#[derive(Debug, Default)]
pub struct NodeList {
    own_name: String,
    by_name: BTreeMap<String, NodeRecord>,
    up: BTreeSet<String>,
    /// Those that are up, and were last seen with no lease.
    silent: BTreeSet<String>,
    /// The number of the last change that it has.
    pub number: u64,
    /// Those that the last refresh has asked for.
    recent: BTreeSet<String>,
    last_sampled: String,
    leader: Option<String>,
    /// Whether a node of the first release is listed.
    pub has_older_node: bool,
}

impl NodeList {
    pub fn new(own_name: &str) -> Self {
        Self { own_name: own_name.into(), last_sampled: own_name.into(), ..Self::default() }
    }

    /// The names to read at the next refresh.
    pub fn next_names(&mut self) -> Vec<String> {
        let following = |name: &str, count| -> Vec<String> {
            let later = self.up.range::<str, _>((Excluded(name), Unbounded));
            let earlier = self.up.range::<str, _>((Unbounded, Included(name)));
            later.chain(earlier).take(count).cloned().collect()
        };
        let (watched, sampled) =
            (following(&self.own_name, WATCHED), following(&self.last_sampled, SAMPLED));
        self.last_sampled = sampled.last().cloned().unwrap_or_default();
        self.recent = watched.into_iter().chain(sampled).chain([self.own_name.clone()]).collect();
        self.recent.union(&self.silent).cloned().collect()
    }

    /// Returns whether a node has gone down.
    pub fn apply(&mut self, NodeChanges { number, nodes }: NodeChanges) -> bool {
        let mut has_gone_down = false;
        for (name, record) in nodes {
            let was_up = self.up.remove(&name);
            self.silent.remove(&name);
            let Some(record) = record else {
                self.by_name.remove(&name);
                continue;
            };
            has_gone_down |= was_up && !record.is_up;
            self.up.extend(record.is_up.then(|| name.clone()));
            self.silent.extend((record.is_up && !record.has_lease).then(|| name.clone()));
            self.by_name.insert(name, record);
        }
        if number > 0 {
            let can_lead = |it: &&NodeRecord| it.is_up && !it.is_draining && it.report.can_lead;
            self.leader = self.by_name.values().find(can_lead).map(|it| it.name.clone());
            self.has_older_node = self.by_name.values().any(|it| !it.report.indexes_labels);
        }
        self.number = self.number.max(number);
        has_gone_down
    }

    pub fn get(&self, name: &str) -> Option<&NodeRecord> {
        self.by_name.get(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &NodeRecord> {
        self.by_name.values()
    }

    /// The nodes whose loads have just been read, and those of these other names.
    pub fn recent_and<'a>(&'a self, names: &'a [String]) -> impl Iterator<Item = &'a NodeRecord> {
        let more = names.iter().filter(|name| !self.recent.contains(*name));
        self.recent.iter().chain(more).filter_map(|name| self.get(name))
    }

    pub fn has_silent_node(&self) -> bool {
        !self.silent.is_empty()
    }

    pub fn has_down_node(&self) -> bool {
        self.up.len() < self.by_name.len()
    }

    pub fn is_leader(&self) -> bool {
        self.leader.as_ref() == Some(&self.own_name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sandboxd_store::Report;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default()
        })]

        #[test]
        fn each_node_reads_a_few_and_all_are_watched_sampled_and_led(
            states in prop::collection::btree_map("[a-z]{2}", any::<[bool; 2]>(), 1..70),
        ) {
            let record = |(name, &[is_up, is_draining]): (&String, &[bool; 2])| {
                let report = Report { can_lead: true, ..Report::default() };
                let record = NodeRecord {
                    name: name.clone(), is_up, is_draining, has_lease: true, report, ..Default::default()
                };
                (name.clone(), Some(record))
            };
            let changes = NodeChanges { number: 1, nodes: states.iter().map(record).collect() };
            let up: BTreeSet<_> = states.iter().filter(|it| it.1[0]).map(|it| it.0.clone()).collect();
            let (mut watched, mut leaders) = (BTreeSet::new(), 0);
            for name in &up {
                let mut list = NodeList::new(name);
                list.apply(changes.clone());
                leaders += usize::from(list.is_leader());
                let rounds: Vec<_> = (0..up.len().div_ceil(SAMPLED)).map(|_| list.next_names()).collect();
                prop_assert!(rounds.iter().all(|names| names.len() <= 1 + WATCHED + SAMPLED));
                prop_assert_eq!(&BTreeSet::from_iter(rounds.concat()), &up);
                let always = |other: &&String| *other != name && rounds.iter().all(|it| it.contains(other));
                watched.extend(up.iter().filter(always).cloned());
            }
            prop_assert!(up.len() < 2 || watched == up);
            prop_assert_eq!(leaders, usize::from(states.values().any(|it| *it == [true, false])));
        }
    }
}
