//! Counts what has been promised, and refuses what would pass a limit.

use std::collections::HashMap;

use sandboxd_store::{Quota, Running, TeamId};

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sandboxes: u32,
    pub memory_mib: u64,
}

/// The size of one sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Team(Quota),
    Node,
    Memory,
}

#[derive(Debug)]
pub struct Ledger {
    pub capacity: Capacity,
    by_team: HashMap<TeamId, Running>,
    sandboxes: u32,
    memory_mib: u64,
}

impl Ledger {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, by_team: HashMap::new(), sandboxes: 0, memory_mib: 0 }
    }

    pub fn of(&self, team: &TeamId) -> Running {
        self.by_team.get(team).copied().unwrap_or_default()
    }

    pub fn memory_mib(&self) -> u64 {
        self.memory_mib
    }

    /// How full the node is, by the nearer of its two limits.
    pub fn load_percent(&self) -> u64 {
        let percent = |used: u64, most: u64| (100 * used).checked_div(most).unwrap_or(100);
        percent(self.sandboxes.into(), self.capacity.sandboxes.into())
            .max(percent(self.memory_mib, self.capacity.memory_mib))
    }

    /// `allowed` is the most that the team may run on this node.
    pub fn admit(&mut self, team: &TeamId, size: Size, allowed: Running) -> Result<(), Full> {
        let used = self.of(team);
        if used.sandboxes >= allowed.sandboxes {
            return Err(Full::Team(Quota::Sandboxes));
        }
        if used.cpus + u64::from(size.cpus) > allowed.cpus {
            return Err(Full::Team(Quota::Cpus));
        }
        if used.memory_mib + u64::from(size.memory_mib) > allowed.memory_mib {
            return Err(Full::Team(Quota::Memory));
        }
        if self.sandboxes >= self.capacity.sandboxes {
            return Err(Full::Node);
        }
        if self.memory_mib + u64::from(size.memory_mib) > self.capacity.memory_mib {
            return Err(Full::Memory);
        }
        self.add(team, size);
        Ok(())
    }

    /// Counts a sandbox that already runs, whatever the limits are now.
    pub fn add(&mut self, team: &TeamId, size: Size) {
        let used = self.by_team.entry(team.clone()).or_default();
        used.sandboxes += 1;
        used.cpus += u64::from(size.cpus);
        used.memory_mib += u64::from(size.memory_mib);
        self.sandboxes += 1;
        self.memory_mib += u64::from(size.memory_mib);
    }

    pub fn remove(&mut self, team: &TeamId, size: Size) {
        match self.by_team.get_mut(team) {
            Some(used) if used.sandboxes > 1 => {
                used.sandboxes -= 1;
                used.cpus -= u64::from(size.cpus);
                used.memory_mib -= u64::from(size.memory_mib);
            }
            _ => drop(self.by_team.remove(team)),
        }
        self.sandboxes -= 1;
        self.memory_mib -= u64::from(size.memory_mib);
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
            steps in prop::collection::vec(("[abc]", 1..4_u32, 1..4_u32, prop::option::weighted(0.3, any::<Index>())), 0..100),
        ) {
            let mut ledger = Ledger::new(Capacity { sandboxes: 6, memory_mib: 12 });
            let allowed = Running { sandboxes: 3, cpus: 7, memory_mib: 6 };
            let mut running: Vec<(TeamId, Size)> = Vec::new();
            for (team, cpus, memory_mib, ending) in steps {
                if let Some(which) = ending.filter(|_| !running.is_empty()) {
                    let (team, size) = running.swap_remove(which.index(running.len()));
                    ledger.remove(&team, size);
                }
                let (team, size) = (TeamId::from(team), Size { cpus, memory_mib });
                let own = || running.iter().filter(|other| other.0 == team).map(|other| other.1);
                let fits = running.len() < 6
                    && own().count() < 3
                    && own().map(|it| it.cpus).sum::<u32>() + cpus <= 7
                    && own().map(|it| it.memory_mib).sum::<u32>() + memory_mib <= 6
                    && running.iter().map(|it| it.1.memory_mib).sum::<u32>() + memory_mib <= 12;
                prop_assert_eq!(ledger.admit(&team, size, allowed).is_ok(), fits);
                running.extend(fits.then_some((team, size)));
            }
            running.iter().for_each(|(team, size)| ledger.remove(team, *size));
            prop_assert!(
                ledger.by_team.is_empty() && ledger.sandboxes == 0 && ledger.memory_mib == 0
            );
        }
    }
}
