//! Decides who has the host's memory. It has no I/O, so every case can be tested.
//!
//! As the available memory falls, it passes four marks. Each adds a step to those before it:
//!
//! | Below | Step |
//! |---|---|
//! | twice the reserve | Standbys and caches go, and idle guests give up their free pages. |
//! | one and a half times | Idle guests sleep. |
//! | the reserve | Starts wait, and busy guests take turns. |
//! | half of it | Guests that grow are frozen until others have left. |

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

/// Making a smaller jail take turns would cost more than it frees.
const SMALL_BYTES: i64 = 8 << 20;
/// A turn lasts this long, and a second more for each so many bytes that must be swapped.
const LEAST_TURN: Duration = Duration::from_secs(2);
const BYTES_PER_TURN_SECOND: i64 = 64 << 20;
/// A start waits this long for idle guests to make room, before it may take a busy one's.
const START_DELAY: Duration = Duration::from_secs(5);
/// A guest whose turn is over goes behind the others that have waited up to this much less.
const TURN_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    #[default]
    None,
    /// Caches are dropped, and idle guests may sleep.
    Low,
    /// Work waits for memory.
    High,
    Critical,
}

#[derive(Clone, Copy, Debug)]
pub struct Host {
    pub available: i64,
    pub reserve: i64,
    /// How many jails may be leaving at once.
    pub most_leaving: usize,
    /// If false, nothing is swapped out or frozen, and only starts wait.
    pub can_swap: bool,
    /// The operator wants a guest to sleep once it has been idle for this long.
    pub sleep_after: Option<Duration>,
}

/// A jail, or a start that asks for room.
#[derive(Clone, Debug)]
pub struct Entry<T> {
    pub team: T,
    /// The memory that it holds now.
    pub resident: i64,
    pub is_growing: bool,
    pub state: State,
}

#[derive(Clone, Copy, Debug)]
pub enum State {
    Awake {
        awake_for: Duration,
        /// None if it is busy.
        idle_for: Option<Duration>,
        /// False for a while after it has turned out to have a near timer.
        may_sleep: bool,
        can_leave: bool,
        can_trim: bool,
    },
    Leaving,
    Trimming,
    Asleep,
    Waiting {
        need: i64,
        waited: Duration,
        reason: Reason,
    },
    /// It has been given room, and is about to take `need` more.
    Arriving {
        need: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It slept, and now has something to do.
    Woken,
    Start,
    /// It had to leave while it was busy.
    Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Admit,
    Trim,
    /// Sleep if it turns out to be idle.
    Sleep,
    /// Leave now, until a packet comes or a few seconds have passed.
    SleepPastTimers,
    /// Leave now, and wait for the next turn.
    Yield,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub pressure: Pressure,
    /// By the index of the entry.
    pub steps: HashMap<usize, Step>,
    /// All that must not run until the next plan.
    pub frozen: Vec<usize>,
    /// What a start could take at once without adding to the pressure.
    pub spare: i64,
}

struct Planner<'a, T> {
    host: Host,
    entries: &'a [Entry<T>],
    /// What each team holds, with what it has been given and less what it is giving up.
    by_team: HashMap<&'a T, i64>,
    free: i64,
    /// What those that are leaving will free, and how many they are.
    outgoing: i64,
    leaving: usize,
    plan: Plan,
}

pub fn plan<T: Eq + Hash>(host: Host, entries: &[Entry<T>]) -> Plan {
    let mut planner = Planner::new(host, entries);
    let blocked = planner.admit();
    let Planner { free, host: Host { reserve, .. }, .. } = planner;
    planner.plan.pressure = match free {
        _ if host.available < reserve / 2 => Pressure::Critical,
        _ if free < reserve || blocked.is_some() => Pressure::High,
        _ if free < 2 * reserve => Pressure::Low,
        _ => Pressure::None,
    };
    planner.plan.spare = if blocked.is_some() { 0 } else { free - reserve * 3 / 2 };
    if host.can_swap {
        planner.take_from_idle(blocked);
        planner.take_from_busy(blocked);
        planner.freeze_growing();
    }
    planner.plan
}

impl<'a, T: Eq + Hash> Planner<'a, T> {
    fn new(host: Host, entries: &'a [Entry<T>]) -> Self {
        let (by_team, free, plan) = (HashMap::new(), host.available, Plan::default());
        let mut this = Self { host, entries, by_team, free, outgoing: 0, leaving: 0, plan };
        for entry in entries {
            let held = this.by_team.entry(&entry.team).or_default();
            match entry.state {
                State::Leaving => {
                    (this.outgoing, this.leaving) =
                        (this.outgoing + entry.resident, this.leaving + 1);
                }
                State::Arriving { need } => {
                    (*held, this.free) = (*held + entry.resident + need, this.free - need);
                }
                _ => *held += entry.resident,
            }
        }
        this
    }

    /// Gives room to those that wait, the team that holds least first. Returns the first that must
    /// go on waiting. Only small ones may pass it, or it could wait for good.
    fn admit(&mut self) -> Option<usize> {
        let (mut waiting, mut blocked) = (Vec::new(), None);
        for (index, entry) in self.entries.iter().enumerate() {
            if let State::Waiting { need, waited, reason } = entry.state {
                let delay = [(Reason::Start, START_DELAY), (Reason::Turn, TURN_DELAY)];
                let delay =
                    delay.iter().find(|it| it.0 == reason).map_or(Duration::ZERO, |it| it.1);
                waiting.push((Reverse(waited + TURN_DELAY - delay), index, need, reason));
            }
        }
        while let Some(next) = (0..waiting.len()).min_by_key(|&at| {
            (self.by_team[&self.entries[waiting[at].1].team], waiting[at].0, waiting[at].1)
        }) {
            let (_, index, need, reason) = waiting.swap_remove(next);
            let may_pass = blocked.is_none() || (need < SMALL_BYTES && reason != Reason::Start);
            if may_pass && self.fits(need, reason) {
                self.plan.steps.insert(index, Step::Admit);
                self.free -= need;
                self.change_team(index, need);
            } else {
                blocked = blocked.or(Some(index));
            }
        }
        blocked
    }

    fn fits(&self, need: i64, reason: Reason) -> bool {
        let (left, reserve) = (self.free - need, self.host.reserve);
        // An idle guest gets its answer out of the reserve, while others make room behind it.
        let must_leave = match reason {
            Reason::Start => reserve,
            _ if need < SMALL_BYTES => reserve / 4,
            Reason::Woken => reserve / 2,
            Reason::Turn => reserve,
        };
        if left >= must_leave || (reason != Reason::Start && !self.host.can_swap) {
            return true;
        }
        // Waiting is of use only while somebody can make room.
        let (mut can_make_room, mut is_alone) = (false, true);
        for (index, entry) in self.entries.iter().enumerate() {
            let is_large = entry.resident >= SMALL_BYTES;
            match entry.state {
                State::Awake { can_leave, .. } => {
                    (can_make_room, is_alone) =
                        (can_make_room || can_leave && is_large, is_alone && !is_large);
                }
                State::Leaving | State::Trimming | State::Arriving { .. } => can_make_room = true,
                State::Asleep | State::Waiting { .. } => {
                    can_make_room |= self.plan.steps.contains_key(&index);
                }
            }
        }
        !can_make_room
            && match reason {
                Reason::Start => is_alone && self.free >= reserve,
                Reason::Woken | Reason::Turn => is_alone || left >= 0,
            }
    }

    /// Those that have been idle longest go first.
    fn take_from_idle(&mut self, blocked: Option<usize>) {
        let target = self.host.reserve * 3 / 2 + self.need_of(blocked);
        let mut idle = Vec::new();
        for (index, entry) in self.entries.iter().enumerate() {
            if let State::Awake {
                idle_for: Some(idle_for),
                can_leave: true,
                may_sleep: true,
                can_trim,
                ..
            } = entry.state
            {
                idle.push((Reverse(idle_for), index, can_trim));
            }
        }
        idle.sort_unstable();
        let mut is_trimming = self.entries.iter().any(|it| matches!(it.state, State::Trimming));
        for (Reverse(idle_for), index, can_trim) in idle {
            let is_asked = self.host.sleep_after.is_some_and(|after| idle_for >= after);
            if is_asked || self.free + self.outgoing < target {
                self.send_away(index, Step::Sleep);
            } else if can_trim && !is_trimming && self.plan.pressure > Pressure::None {
                self.plan.steps.insert(index, Step::Trim);
                is_trimming = true;
            }
        }
    }

    /// The team that holds most goes first, and in it a jail that only has timers to serve, or else
    /// the one that has been awake longest.
    fn take_from_busy(&mut self, blocked: Option<usize>) {
        let blocked = blocked.filter(|&index| match self.entries[index].state {
            State::Waiting { reason: Reason::Start, waited, .. } => waited >= START_DELAY,
            _ => true,
        });
        let (reserve, need) = (self.host.reserve, self.need_of(blocked));
        while self.free + self.outgoing < reserve + need {
            let is_short = self.free + self.outgoing < reserve;
            // The last one may use the reserve, unless that keeps another waiting.
            let may_cut_short = is_short && self.large_and_staying().nth(1).is_some();
            let claim = blocked.map(|index| self.by_team[&self.entries[index].team] + need);
            let candidates = self.large_and_staying().filter_map(|(index, entry)| {
                let State::Awake { awake_for, idle_for, can_leave: true, .. } = entry.state else {
                    return None;
                };
                let held = self.by_team[&entry.team];
                let seconds = (entry.resident / BYTES_PER_TURN_SECOND).cast_unsigned();
                let has_had_turn =
                    idle_for.is_some() || awake_for >= LEAST_TURN + Duration::from_secs(seconds);
                // A team needn't wait for the end of a turn to get less than the other then keeps.
                let must_yield =
                    claim.is_some_and(|claim| has_had_turn || claim <= held - entry.resident);
                (may_cut_short || must_yield).then_some(((held, idle_for, awake_for), index))
            });
            match candidates.max() {
                Some(((_, None, _), index)) if self.send_away(index, Step::Yield) => {}
                Some(((_, Some(_), _), index)) if self.send_away(index, Step::SleepPastTimers) => {}
                _ => break,
            }
        }
    }

    /// If nobody can leave, the largest runs on. It may finish, or else the kernel will take it.
    fn freeze_growing(&mut self) {
        if self.plan.pressure < Pressure::Critical {
            return;
        }
        let growing = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_growing);
        let mut growing: Vec<_> = growing.map(|(index, entry)| (entry.resident, index)).collect();
        growing.sort_unstable();
        if self.leaving == 0 {
            growing.pop();
        }
        self.plan.frozen = growing.into_iter().map(|(_, index)| index).collect();
    }

    fn large_and_staying(&self) -> impl Iterator<Item = (usize, &'a Entry<T>)> {
        self.entries.iter().enumerate().filter(|(index, entry)| {
            matches!(entry.state, State::Awake { .. } | State::Trimming | State::Arriving { .. })
                && entry.resident >= SMALL_BYTES
                && !self.plan.steps.contains_key(index)
        })
    }

    /// Returns false if too many are leaving already.
    fn send_away(&mut self, index: usize, step: Step) -> bool {
        let has_room = self.leaving < self.host.most_leaving;
        if has_room {
            let resident = self.entries[index].resident;
            (self.outgoing, self.leaving) = (self.outgoing + resident, self.leaving + 1);
            self.change_team(index, -resident);
            self.plan.steps.insert(index, step);
        }
        has_room
    }

    fn need_of(&self, index: Option<usize>) -> i64 {
        match index.map(|index| self.entries[index].state) {
            Some(State::Waiting { need, .. }) => need,
            _ => 0,
        }
    }

    fn change_team(&mut self, index: usize, bytes: i64) {
        *self.by_team.entry(&self.entries[index].team).or_default() += bytes;
    }
}

#[cfg(test)]
mod tests;
