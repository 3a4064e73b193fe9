//! Counts what has been promised, and refuses what would pass a limit.

use std::collections::HashMap;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sandboxes: u32,
    pub sandboxes_per_team: u32,
    pub memory_mib: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Team,
    Node,
    Memory,
}

#[derive(Debug)]
pub struct Ledger {
    pub capacity: Capacity,
    by_team: HashMap<String, u32>,
    sandboxes: u32,
    memory_mib: u64,
}

impl Ledger {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, by_team: HashMap::new(), sandboxes: 0, memory_mib: 0 }
    }

    pub fn count_of(&self, team: &str) -> u32 {
        self.by_team.get(team).copied().unwrap_or(0)
    }

    /// How full the node is, by the nearer of its two limits.
    pub fn load_percent(&self) -> u64 {
        let percent = |used: u64, most: u64| (100 * used).checked_div(most).unwrap_or(100);
        percent(self.sandboxes.into(), self.capacity.sandboxes.into())
            .max(percent(self.memory_mib, self.capacity.memory_mib))
    }

    pub fn admit(&mut self, team: &str, memory_mib: u32) -> Result<(), Full> {
        if self.count_of(team) >= self.capacity.sandboxes_per_team {
            return Err(Full::Team);
        }
        if self.sandboxes >= self.capacity.sandboxes {
            return Err(Full::Node);
        }
        if self.memory_mib + u64::from(memory_mib) > self.capacity.memory_mib {
            return Err(Full::Memory);
        }
        self.add(team, memory_mib);
        Ok(())
    }

    /// Counts a sandbox that already runs, whatever the limits are now.
    pub fn add(&mut self, team: &str, memory_mib: u32) {
        *self.by_team.entry(team.to_owned()).or_default() += 1;
        self.sandboxes += 1;
        self.memory_mib += u64::from(memory_mib);
    }

    pub fn remove(&mut self, team: &str, memory_mib: u32) {
        match self.by_team.get_mut(team) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.by_team.remove(team)),
        }
        self.sandboxes -= 1;
        self.memory_mib -= u64::from(memory_mib);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_sandbox_is_refused_exactly_when_it_would_pass_a_limit(
            steps in prop::collection::vec(("[abc]", 1..4_u32, prop::option::weighted(0.3, any::<Index>())), 0..100),
        ) {
            let mut ledger =
                Ledger::new(Capacity { sandboxes: 6, sandboxes_per_team: 3, memory_mib: 12 });
            let mut running: Vec<(String, u32)> = Vec::new();
            for (team, size, ending) in steps {
                if let Some(which) = ending.filter(|_| !running.is_empty()) {
                    let (team, size) = running.swap_remove(which.index(running.len()));
                    ledger.remove(&team, size);
                }
                let fits = running.len() < 6
                    && running.iter().filter(|other| other.0 == team).count() < 3
                    && running.iter().map(|other| other.1).sum::<u32>() + size <= 12;
                prop_assert_eq!(ledger.admit(&team, size).is_ok(), fits);
                running.extend(fits.then_some((team, size)));
            }
            running.iter().for_each(|(team, size)| ledger.remove(team, *size));
            prop_assert!(
                ledger.by_team.is_empty() && ledger.sandboxes == 0 && ledger.memory_mib == 0
            );
        }
    }
}
