//! Counts the bytes that each team stores and decides who may store more, with no locks or I/O.
//!
//! A team with no quota has a dynamic threshold, like a port of a switch with a shared buffer: it
//! may grow while it has less than [`SHARE_FACTOR`] times what is still spare. So one team stops at
//! four fifths of the space, and the next at four fifths of the rest.

use std::collections::HashMap;

use sandboxd_store::{SnapshotCount, TeamId};

pub const SHARE_FACTOR: u64 = 4;
/// A rescue leaves this fraction of the reserve, for the database.
const RESCUE_LEAVES_ONE_IN: u64 = 16;

#[derive(Debug, Default)]
pub struct Space {
    pub reserve: u64,
    /// What is kept free for the memory of sleeping sandboxes, on top of the reserve.
    pub kept: u64,
    /// What the saves under way may yet write.
    pub set_aside: u64,
    /// Whether volumes lie on the data folder's file system.
    pub has_volumes: bool,
    pub teams: HashMap<TeamId, TeamSpace>,
}

/// What one team stores, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct TeamSpace {
    pub snapshots: SnapshotCount,
    /// Its templates and the files of its build cache.
    pub templates: u64,
    /// The most that each of those two may have grown since it was measured.
    pub new_snapshots: u64,
    pub new_templates: u64,
    pub running_disks: u64,
    /// For saves, uploads and builds that are under way.
    pub claimed: u64,
    pub on_other_nodes: u64,
    pub in_bucket_alone: u64,
    pub volumes: u64,
}

/// What a save asks for.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// It writes `bytes`, and the team ends up with `growth` more than it had.
    WithinQuota { bytes: u64, growth: u64 },
    /// Files would be lost without it, so it has no quota and may use the reserve.
    Rescue { bytes: u64 },
}

/// Why something doesn't fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Quota,
    Share,
    Disk,
}

impl Need {
    pub fn bytes(self) -> u64 {
        let (Self::WithinQuota { bytes, .. } | Self::Rescue { bytes }) = self;
        bytes
    }

    pub fn growth(self) -> u64 {
        match self {
            Self::WithinQuota { growth, .. } => growth,
            Self::Rescue { .. } => 0,
        }
    }
}

impl TeamSpace {
    pub fn unmeasured(&self) -> u64 {
        self.new_snapshots + self.new_templates
    }

    /// Without its volumes, which belong to no node.
    pub fn here(&self) -> u64 {
        self.snapshots.bytes
            + self.templates
            + self.unmeasured()
            + self.running_disks
            + self.claimed
    }

    pub fn everywhere(&self) -> u64 {
        self.here() + self.on_other_nodes + self.in_bucket_alone + self.volumes
    }
}

impl Space {
    pub fn of(&self, team: &TeamId) -> TeamSpace {
        self.teams.get(team).copied().unwrap_or_default()
    }

    pub fn of_mut(&mut self, team: &TeamId) -> &mut TeamSpace {
        self.teams.entry(team.clone()).or_default()
    }

    /// Sets one figure of every team. For a team that is left out, it is 0.
    pub fn set_for_all(&mut self, bytes: HashMap<TeamId, u64>, of: fn(&mut TeamSpace) -> &mut u64) {
        self.teams.values_mut().for_each(|used| *of(used) = 0);
        bytes
            .into_iter()
            .for_each(|(team, bytes)| *of(self.teams.entry(team).or_default()) = bytes);
    }

    /// What nobody has a claim to, when the file system has `free` bytes.
    pub fn spare(&self, free: u64) -> u64 {
        free.saturating_sub(self.reserve).saturating_sub(self.kept).saturating_sub(self.set_aside)
    }

    /// What the team takes of the data folder's file system.
    pub fn on_this_disk(&self, team: &TeamId) -> u64 {
        let used = self.of(team);
        used.here() + if self.has_volumes { used.volumes } else { 0 }
    }

    /// How much more the team may store.
    pub fn left(&self, team: &TeamId, quota: Option<u64>, free: u64) -> u64 {
        self.left_of(self.spare(free), self.on_this_disk(team), team, quota)
    }

    /// The same for its volumes, whose file system has `free` bytes.
    pub fn left_for_volumes(&self, team: &TeamId, quota: Option<u64>, free: u64) -> u64 {
        match self.has_volumes {
            true => self.left(team, quota, free),
            false => {
                self.left_of(free.saturating_sub(self.reserve), self.of(team).volumes, team, quota)
            }
        }
    }

    fn left_of(&self, spare: u64, taken: u64, team: &TeamId, quota: Option<u64>) -> u64 {
        match quota {
            Some(quota) => quota.saturating_sub(self.of(team).everywhere()).min(spare),
            // Each byte that it adds is also one fewer that is spare.
            None => spare.saturating_mul(SHARE_FACTOR).saturating_sub(taken) / (SHARE_FACTOR + 1),
        }
    }

    pub fn check(
        &self,
        team: &TeamId,
        quota: Option<u64>,
        free: u64,
        need: Need,
    ) -> Result<(), Shortage> {
        let room = match need {
            Need::WithinQuota { .. } => self.spare(free),
            Need::Rescue { .. } => {
                free.saturating_sub(self.reserve / RESCUE_LEAVES_ONE_IN + self.set_aside)
            }
        };
        let growth = need.growth();
        match quota {
            Some(quota) if growth > quota.saturating_sub(self.of(team).everywhere()) => {
                Err(Shortage::Quota)
            }
            _ if need.bytes() > room => Err(Shortage::Disk),
            _ if growth > self.left(team, quota, free) => Err(Shortage::Share),
            _ => Ok(()),
        }
    }

    /// Sets aside the space for a save that has passed [`Self::check`].
    pub fn begin_save(&mut self, team: &TeamId, need: Need) {
        self.set_aside += need.bytes();
        self.of_mut(team).claimed += need.growth();
    }

    /// It counts at its full size until the team's snapshots are measured again.
    pub fn end_save(&mut self, team: &TeamId, need: Need) {
        self.set_aside -= need.bytes();
        let used = self.of_mut(team);
        used.claimed -= need.growth();
        used.new_snapshots += need.bytes();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn team(name: &str) -> TeamId {
        name.to_owned().into()
    }

    #[test]
    fn each_team_may_take_four_fifths_of_what_is_spare() {
        let (mut space, mut free) = (Space { reserve: 70, kept: 30, ..Space::default() }, 1100);
        for (name, share) in [("a", 800), ("b", 160), ("c", 32)] {
            assert_eq!(space.left(&team(name), None, free), share);
            space.of_mut(&team(name)).running_disks = share;
            free -= share;
            assert_eq!(space.left(&team(name), None, free), 0);
        }
    }

    #[test]
    fn a_team_at_its_quota_may_do_what_adds_nothing() {
        let (mut space, team) = (Space { reserve: 160, ..Space::default() }, team("a"));
        space.of_mut(&team).on_other_nodes = 500;
        let check = |need| space.check(&team, Some(500), 260, need);
        assert_eq!(check(Need::WithinQuota { bytes: 1, growth: 1 }), Err(Shortage::Quota));
        assert_eq!(check(Need::WithinQuota { bytes: 100, growth: 0 }), Ok(()));
        assert_eq!(check(Need::WithinQuota { bytes: 101, growth: 0 }), Err(Shortage::Disk));
        assert_eq!(check(Need::Rescue { bytes: 250 }), Ok(()));
        assert_eq!(check(Need::Rescue { bytes: 251 }), Err(Shortage::Disk));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn saves_that_overlap_pass_no_quota_share_or_reserve(
            steps in prop::collection::vec((0..3_usize, 1..400_u64, 0..4, any::<Index>()), 0..200),
        ) {
            let teams = [(team("a"), None), (team("b"), None), (team("c"), Some(300))];
            let mut space = Space { reserve: 100, kept: 50, ..Space::default() };
            let (mut stored, mut saves) = ([0; 3], Vec::new());
            for (who, bytes, step, which) in steps {
                let ((team, quota), free) = (&teams[who], 1150 - stored.iter().sum::<u64>());
                let need = Need::WithinQuota { bytes, growth: bytes };
                match step {
                    0 if !saves.is_empty() => {
                        let (who, need): (usize, Need) = saves.swap_remove(which.index(saves.len()));
                        stored[who] += need.bytes().min(bytes);
                        space.end_save(&teams[who].0, need);
                    }
                    1 => {
                        stored[who] = stored[who].saturating_sub(bytes / 8);
                        let used = space.of_mut(team);
                        (used.snapshots.bytes, used.new_snapshots) = (stored[who], 0);
                    }
                    _ => {
                        let fits = space.check(team, *quota, free, need).is_ok();
                        prop_assert_eq!(fits, bytes <= space.left(team, *quota, free));
                        if fits {
                            space.begin_save(team, need);
                            saves.push((who, need));
                        }
                    }
                }
                prop_assert!(stored.iter().sum::<u64>() + space.set_aside <= 1000);
                prop_assert!(stored[0] <= 800 && stored[1] <= 800 && stored[2] <= 300);
            }
            saves.into_iter().for_each(|(who, need)| space.end_save(&teams[who].0, need));
            prop_assert!(space.set_aside == 0 && space.teams.values().all(|it| it.claimed == 0));
        }
    }
}
