//! Decides which team gets the next turn, with no locks or I/O.
//!
//! A free turn goes to the waiting team that holds the fewest, and round robin among equals. Each
//! team is served in its order of arrival. A team that is alone may use all turns and all places,
//! so two rules make room for one that comes later:
//!
//! - There is one spare turn, which only a team that holds none may take.
//! - In a full queue, a newcomer takes the last place of the team that has the most.

use std::collections::{HashMap, VecDeque};

use sandboxd_store::TeamId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

/// `W` is whatever tells a waiter of its turn.
#[derive(Debug)]
pub struct FairQueue<W> {
    turns: usize,
    places: usize,
    held: HashMap<TeamId, usize>,
    /// The team that was served last is at the back. No line is empty.
    lines: VecDeque<(TeamId, VecDeque<(Ticket, W)>)>,
    next_ticket: u64,
}

impl<W> FairQueue<W> {
    pub fn new(turns: usize, places: usize) -> Self {
        Self { turns, places, held: HashMap::new(), lines: VecDeque::new(), next_ticket: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.held.values().sum()
    }

    pub fn waiting(&self) -> usize {
        self.lines.iter().map(|(_, line)| line.len()).sum()
    }

    /// This passes nobody, since a team waits only while it can't have a turn.
    pub fn try_take(&mut self, team: &TeamId) -> bool {
        let may_take = self.in_use() < self.turns + usize::from(self.held_by(team) == 0);
        if may_take {
            *self.held.entry(team.clone()).or_default() += 1;
        }
        may_take
    }

    /// Call this when [`Self::try_take`] has failed. A waiter that gets no place, or loses its
    /// place later, is dropped.
    pub fn join(&mut self, team: &TeamId, waiter: W) -> Ticket {
        self.next_ticket += 1;
        let (ticket, own) = (Ticket(self.next_ticket), self.line_of(team));
        if self.waiting() >= self.places {
            let ahead = own.map_or(0, |own| self.lines[own].1.len());
            match self.lines.iter_mut().map(|(_, line)| line).max_by_key(|line| line.len()) {
                Some(longest) if longest.len() > ahead + 1 => drop(longest.pop_back()),
                _ => return ticket,
            }
        }
        match own {
            Some(own) => self.lines[own].1.push_back((ticket, waiter)),
            None => self.lines.push_back((team.clone(), [(ticket, waiter)].into())),
        }
        ticket
    }

    /// Does nothing if that ticket no longer waits.
    pub fn leave(&mut self, team: &TeamId, ticket: Ticket) {
        if let Some(own) = self.line_of(team) {
            self.lines[own].1.retain(|(other, _)| *other != ticket);
            self.lines.retain(|(_, line)| !line.is_empty());
        }
    }

    /// Ends one of a team's turns, and returns whoever gets a turn in its place.
    pub fn release(&mut self, team: &TeamId) -> Option<(TeamId, W)> {
        match self.held.get_mut(team) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.held.remove(team)),
        }
        let next = (0..self.lines.len()).min_by_key(|&it| self.held_by(&self.lines[it].0))?;
        if !self.try_take(&self.lines[next].0.clone()) {
            return None;
        }
        let (team, mut line) = self.lines.remove(next)?;
        let (_, waiter) = line.pop_front()?;
        if !line.is_empty() {
            self.lines.push_back((team.clone(), line));
        }
        Some((team, waiter))
    }

    fn held_by(&self, team: &TeamId) -> usize {
        self.held.get(team).copied().unwrap_or(0)
    }

    fn line_of(&self, team: &TeamId) -> Option<usize> {
        self.lines.iter().position(|(other, _)| other == team)
    }
}

#[cfg(test)]
mod tests {
    use std::rc::{Rc, Weak};

    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn team(name: char) -> TeamId {
        name.to_string().into()
    }

    #[test]
    fn teams_take_turns_whoever_came_first() {
        let mut queue = FairQueue::new(1, 100);
        let mut holders = VecDeque::new();
        for name in "aaaaaabbbbcccd".chars() {
            match queue.try_take(&team(name)) {
                true => holders.push_back(team(name)),
                false => drop(queue.join(&team(name), ())),
            }
        }
        let mut order = String::new();
        while let Some(done) = holders.pop_front() {
            order += done.as_str();
            holders.extend(queue.release(&done).map(|(next, ())| next));
        }
        assert_eq!(order, "ababcdabcabcaa");
    }

    #[derive(Clone, Debug)]
    enum Step {
        Arrive(char),
        GiveUp(Index),
        Finish(Index),
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_team_keeps_another_from_a_turn_or_a_place(
            turns in 1..4_usize,
            places in 0..8_usize,
            steps in prop::collection::vec(prop_oneof![
                4 => Just(Step::Arrive('a')),
                3 => prop::char::range('b', 'e').prop_map(Step::Arrive),
                1 => any::<Index>().prop_map(Step::GiveUp),
                4 => any::<Index>().prop_map(Step::Finish),
            ], 0..150),
        ) {
            let mut queue = FairQueue::<Rc<()>>::new(turns, places);
            let mut holders: Vec<TeamId> = Vec::new();
            // Each waiter also counts the turns that passed it while it was first in its team's
            // line and its team held none.
            let mut waiters: Vec<(TeamId, Ticket, Weak<()>, usize)> = Vec::new();
            let held = |holders: &[TeamId], team: &TeamId| holders.iter().filter(|it| *it == team).count();
            for step in steps {
                match step {
                    Step::Arrive(name) if queue.try_take(&team(name)) => {
                        prop_assert!(waiters.iter().all(|it| it.0 != team(name)));
                        holders.push(team(name));
                    }
                    Step::Arrive(name) => {
                        let places_of = |team: &TeamId| waiters.iter().filter(|it| it.0 == *team).count();
                        let most = waiters.iter().map(|it| places_of(&it.0)).max().unwrap_or(0);
                        let is_due = waiters.len() < places || places_of(&team(name)) + 1 < most;
                        let waiter = Rc::new(());
                        let (weak, ticket) = (Rc::downgrade(&waiter), queue.join(&team(name), waiter));
                        prop_assert_eq!(weak.strong_count() > 0, is_due);
                        for lost in waiters.iter().filter(|it| it.2.strong_count() == 0) {
                            prop_assert_eq!(places_of(&lost.0), most);
                        }
                        waiters.push((team(name), ticket, weak, 0));
                    }
                    Step::GiveUp(which) if !waiters.is_empty() => {
                        let (team, ticket, ..) = waiters.remove(which.index(waiters.len()));
                        queue.leave(&team, ticket);
                    }
                    Step::Finish(which) if !holders.is_empty() => {
                        let done = holders.swap_remove(which.index(holders.len()));
                        if let Some((next, waiter)) = queue.release(&done) {
                            let first = waiters.iter().find(|it| it.0 == next).unwrap();
                            prop_assert!(first.2.ptr_eq(&Rc::downgrade(&waiter)));
                            let mut seen = vec![next.clone()];
                            for (team, _, _, passed) in &mut waiters {
                                prop_assert!(held(&holders, team) >= held(&holders, &next));
                                if !seen.contains(team) && held(&holders, team) == 0 {
                                    *passed += 1;
                                    prop_assert!(*passed <= 4, "there are only four other teams");
                                }
                                seen.push(team.clone());
                            }
                            holders.push(next);
                        }
                    }
                    Step::GiveUp(_) | Step::Finish(_) => {}
                }
                waiters.retain(|it| it.2.strong_count() > 0);
                prop_assert_eq!((queue.in_use(), queue.waiting()), (holders.len(), waiters.len()));
                prop_assert!(holders.len() <= turns + 1 && waiters.len() <= places);
                prop_assert!(holders.iter().all(|team| held(&holders, team) <= turns));
                for (team, ..) in &waiters {
                    prop_assert!(holders.len() >= turns + usize::from(held(&holders, team) == 0));
                }
            }
            while let Some(done) = holders.pop() {
                holders.extend(queue.release(&done).map(|(next, _)| next));
            }
            prop_assert!(queue.held.is_empty() && queue.lines.is_empty());
        }
    }
}
