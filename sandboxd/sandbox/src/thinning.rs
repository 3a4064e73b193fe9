//! Decides which checkpoints a history gives up. It keeps the first and the newest, and makes the
//! gaps between the others grow with their age, so that a search can reach far back.

use std::collections::HashMap;

use sandboxd_store::StepRecord;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub checkpoints: usize,
    /// For [`history_bytes`].
    pub bytes: u64,
}

/// What the steps' checkpoints store beyond the newest one. A file that several share counts once.
pub fn history_bytes(steps: &[StepRecord]) -> u64 {
    let mut files =
        steps.iter().rev().filter(|it| it.checkpoint.is_some()).map(|it| &it.details.files);
    let Some(newest) = files.next() else { return 0 };
    let older: HashMap<_, _> =
        files.flatten().filter(|(name, _)| !newest.contains_key(*name)).collect();
    older.into_values().sum()
}

/// Returns the steps that must lose their checkpoints. `steps` has the oldest first.
pub fn thin(mut steps: Vec<StepRecord>, budget: Budget) -> Vec<StepRecord> {
    steps.retain(|step| step.checkpoint.is_some());
    let mut thinned = Vec::new();
    while let [_, .., newest] = &steps[..]
        && (steps.len() > budget.checkpoints || history_bytes(&steps) > budget.bytes)
    {
        // The gap that it would leave, for its age.
        let loss = |at: usize| {
            let gap = steps[at + 1].number - steps[at - 1].number;
            f64::from(gap) / f64::from(newest.number - steps[at].number)
        };
        let least = (1..steps.len() - 1).min_by(|&one, &other| loss(one).total_cmp(&loss(other)));
        thinned.push(steps.remove(least.unwrap_or(0)));
    }
    thinned
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sandboxd_api::StepKind;
    use sandboxd_store::{Checkpoint, StepDetails};

    use super::*;

    /// Each step stores a file of its own, and shares that of the step before it.
    fn run(sizes: &[u64], budget: Budget) -> Vec<StepRecord> {
        let mut steps = Vec::<StepRecord>::new();
        for (number, at) in (0..).zip(0..sizes.len()) {
            let mut details = StepDetails::new(StepKind::Command, String::new());
            details.files = [at.saturating_sub(1), at].map(|it| (it.to_string(), sizes[it])).into();
            let checkpoint = Checkpoint { snapshot_id: at.to_string(), build_id: String::new() };
            steps.push(StepRecord { number, checkpoint: Some(checkpoint), details });
            let thinned = thin(steps.clone(), budget);
            steps.retain(|step| !thinned.contains(step));
        }
        steps
    }

    #[test]
    fn a_long_history_keeps_its_start_its_last_steps_and_no_wide_gap() {
        let steps = run(&[1; 1000], Budget { checkpoints: 40, bytes: u64::MAX });
        let numbers: Vec<_> = steps.iter().map(|step| step.number).collect();
        assert!(
            numbers.starts_with(&[0]) && numbers.ends_with(&[995, 996, 997, 998, 999]),
            "{numbers:?}"
        );
        assert!(
            numbers.windows(2).all(|it| it[1] - it[0] <= (999 - it[0]).div_ceil(3)),
            "{numbers:?}"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_budget_holds_and_the_newest_stays(
            sizes in prop::collection::vec(0..50_u64, 1..30),
            checkpoints in 1..12_usize,
            bytes in 0..400_u64,
        ) {
            let steps = run(&sizes, Budget { checkpoints, bytes });
            prop_assert!(steps.len() <= checkpoints && history_bytes(&steps) <= bytes);
            prop_assert_eq!(steps.last().unwrap().number as usize, sizes.len() - 1);
            if sizes.iter().sum::<u64>() <= bytes {
                prop_assert_eq!(steps.len(), sizes.len().min(checkpoints));
            }
        }
    }
}
