//! Lets async code wait in a [`FairQueue`].

use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_store::TeamId;
use tokio::sync::oneshot;

use crate::fair_queue::{FairQueue, Ticket};

#[derive(Clone, Debug)]
pub struct Turns(Arc<Mutex<FairQueue<oneshot::Sender<Turn>>>>);

/// It passes to the next in line when it is dropped.
#[derive(Debug)]
pub struct Turn {
    turns: Turns,
    team: TeamId,
}

struct Place<'a> {
    turns: &'a Turns,
    team: &'a TeamId,
    ticket: Ticket,
}

impl Turns {
    pub fn new(turns: usize, places: usize) -> Self {
        Self(Arc::new(FairQueue::new(turns, places).into()))
    }

    /// Returns none if the queue has no place for the team. It may be cancelled at any time.
    pub async fn take(&self, team: &TeamId) -> Option<Turn> {
        let (waiter, turn) = oneshot::channel();
        let ticket = {
            let mut queue = self.0.lock();
            if queue.try_take(team) {
                return Some(Turn { turns: self.clone(), team: team.clone() });
            }
            queue.join(team, waiter)
        };
        let _place = Place { turns: self, team, ticket };
        turn.await.ok()
    }

    pub fn in_use(&self) -> usize {
        self.0.lock().in_use()
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().waiting()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let next = self.turns.0.lock().release(&self.team);
        if let Some((team, waiter)) = next {
            // If the waiter gives up just now, this turn is dropped too, and so passes on.
            let _ = waiter.send(Self { turns: self.turns.clone(), team });
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.turns.0.lock().leave(self.team, self.ticket);
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// A call is also dropped before its first poll, and after its turn was sent to it.
        #[test]
        fn no_turn_or_place_is_lost_wherever_a_call_is_cancelled(
            steps in prop::collection::vec((0..6, any::<Index>()), 0..150),
        ) {
            let (turns, teams) = (Turns::new(2, 4), ["a", "b", "c"].map(|it| TeamId::from(it.to_owned())));
            let (mut calls, mut held) = (Vec::new(), Vec::new());
            let mut context = Context::from_waker(Waker::noop());
            for (step, which) in steps {
                match step {
                    0 | 1 => calls.push(Box::pin(turns.take(which.get(&teams)))),
                    2 if !held.is_empty() => drop(held.swap_remove(which.index(held.len()))),
                    3 if !calls.is_empty() => drop(calls.swap_remove(which.index(calls.len()))),
                    _ => calls.retain_mut(|call| match call.as_mut().poll(&mut context) {
                        Poll::Ready(turn) => {
                            held.extend(turn);
                            false
                        }
                        Poll::Pending => true,
                    }),
                }
                prop_assert!(held.len() <= turns.in_use() && turns.in_use() <= 3);
            }
            drop(calls);
            prop_assert_eq!((turns.in_use(), turns.waiting()), (held.len(), 0));
            drop(held);
            prop_assert_eq!(turns.in_use(), 0);
        }
    }
}
