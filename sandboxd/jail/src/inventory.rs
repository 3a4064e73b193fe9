//! The pool's bookkeeping: which slot numbers are taken, and when to build or keep a slot.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub ready: usize,
    /// Counts every slot: ready, in use, being built or being cleaned.
    pub all: usize,
}

#[derive(Debug)]
pub struct Inventory<T> {
    spare: usize,
    ready: Vec<T>,
    numbers: BTreeSet<u32>,
    refilling: bool,
}

impl<T> Inventory<T> {
    pub fn new(spare: usize) -> Self {
        Self { spare, ready: Vec::new(), numbers: BTreeSet::new(), refilling: true }
    }

    pub fn counts(&self) -> Counts {
        Counts { ready: self.ready.len(), all: self.numbers.len() }
    }

    /// Reserves and returns the lowest unused slot number.
    pub fn claim(&mut self) -> u32 {
        let free =
            (0..).find(|number| !self.numbers.contains(number)).expect("fewer than 2^32 slots");
        self.reserve(free);
        free
    }

    pub fn reserve(&mut self, number: u32) {
        self.numbers.insert(number);
    }

    pub fn release(&mut self, number: u32) {
        self.numbers.remove(&number);
    }

    /// Takes the slot that became ready last. Refilling starts only when half of the spares are
    /// gone, so that under steady load returned slots fill the gap and none has to be built.
    pub fn take(&mut self) -> Option<T> {
        let slot = self.ready.pop();
        self.refilling |= self.ready.len() < self.spare.div_ceil(2);
        slot
    }

    pub fn put(&mut self, slot: T) {
        self.ready.push(slot);
        self.refilling &= self.needs_spares();
    }

    /// How many of the spares are missing.
    pub fn missing_spares(&self) -> usize {
        self.spare.saturating_sub(self.ready.len())
    }

    pub fn needs_spares(&self) -> bool {
        self.missing_spares() > 0
    }

    /// Records that a returned slot could not be reused, so that a replacement is built.
    pub fn note_discarded(&mut self) {
        self.refilling = true;
    }

    pub fn wants_new(&self) -> bool {
        self.refilling && self.needs_spares()
    }

    /// Stops refilling, and returns the ready slots.
    pub fn close(&mut self) -> Vec<T> {
        self.spare = 0;
        std::mem::take(&mut self.ready)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Take,
        Return(prop::sample::Index, bool),
        Refill,
    }

    fn refill(inventory: &mut Inventory<u32>) -> bool {
        inventory
            .wants_new()
            .then(|| inventory.claim())
            .map(|number| inventory.put(number))
            .is_some()
    }

    fn give_back(inventory: &mut Inventory<u32>, number: u32, is_clean: bool) {
        if is_clean && inventory.needs_spares() {
            return inventory.put(number);
        }
        inventory.release(number);
        if !is_clean {
            inventory.note_discarded();
        }
    }

    #[test]
    fn steady_use_builds_nothing() {
        let mut inventory = Inventory::new(4);
        while refill(&mut inventory) {}
        for _ in 0..10 {
            let taken = [inventory.take().unwrap(), inventory.take().unwrap()];
            assert!(!inventory.wants_new());
            taken.into_iter().for_each(|number| give_back(&mut inventory, number, true));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_number_is_shared_and_the_pool_returns_to_its_size(
            spare in 0..6_usize,
            steps in prop::collection::vec(prop_oneof![
                Just(Step::Take),
                Just(Step::Refill),
                any::<(prop::sample::Index, bool)>().prop_map(|(which, clean)| Step::Return(which, clean)),
            ], 0..80),
        ) {
            let (mut inventory, mut used) = (Inventory::new(spare), Vec::new());
            for step in steps {
                match step {
                    Step::Take => used.push(inventory.take().unwrap_or_else(|| inventory.claim())),
                    Step::Refill => drop(refill(&mut inventory)),
                    Step::Return(which, clean) if !used.is_empty() => {
                        give_back(&mut inventory, used.swap_remove(which.index(used.len())), clean);
                    }
                    Step::Return(..) => {}
                }
                let distinct: BTreeSet<_> = used.iter().chain(&inventory.ready).copied().collect();
                prop_assert_eq!(distinct.len(), used.len() + inventory.ready.len());
                prop_assert_eq!(&distinct, &inventory.numbers);
                prop_assert!(inventory.ready.len() <= spare);
            }
            used.into_iter().for_each(|number| give_back(&mut inventory, number, true));
            while refill(&mut inventory) {}
            prop_assert_eq!(inventory.counts(), Counts { ready: spare, all: spare });
        }
    }
}
