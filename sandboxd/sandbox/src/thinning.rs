//! Decides which checkpoints a history gives up. It keeps the newest, favours the first, and makes
//! the gaps between the others grow with their age, so that a search can reach far back.

use std::collections::HashMap;

use sandboxd_store::StepRecord;

/// Far more than the loss of any other step that frees as much.
const FIRST_STEPS_LOSS: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub checkpoints: usize,
    /// For [`history_bytes`].
    pub bytes: u64,
}

/// What the steps' checkpoints store beyond the largest one. A file that several share counts once.
pub fn history_bytes(steps: &[StepRecord]) -> u64 {
    let files = steps.iter().filter(|it| it.checkpoint.is_some()).map(|it| &it.details.files);
    let largest = files.clone().map(|own| own.values().sum()).max().unwrap_or(0);
    files.flatten().collect::<HashMap<_, _>>().into_values().sum::<u64>().saturating_sub(largest)
}

/// Returns the steps that must lose their checkpoints. `steps` has the oldest first.
pub fn thin(mut steps: Vec<StepRecord>, budget: Budget) -> Vec<StepRecord> {
    steps.retain(|step| step.checkpoint.is_some());
    let mut thinned = Vec::new();
    while let [_, .., newest] = &steps[..] {
        let gains = match history_bytes(&steps) > budget.bytes {
            true => shares(&steps),
            false if steps.len() > budget.checkpoints => vec![1.0; steps.len()],
            false => break,
        };
        // The gap that it would leave, for its age and for what that gains.
        let loss = |at: usize| {
            let Some(before) = at.checked_sub(1) else { return FIRST_STEPS_LOSS / gains[0] };
            let gap = steps[at + 1].number - steps[before].number;
            f64::from(gap) / f64::from(newest.number - steps[at].number) / gains[at]
        };
        let least = (0..steps.len() - 1).min_by(|&one, &other| loss(one).total_cmp(&loss(other)));
        thinned.push(steps.remove(least.unwrap_or(0)));
    }
    thinned
}

/// Divides the bytes of each file that the newest checkpoint lacks among those that have it.
fn shares(steps: &[StepRecord]) -> Vec<f64> {
    let mut holders = HashMap::<_, f64>::new();
    for name in steps.iter().flat_map(|step| step.details.files.keys()) {
        *holders.entry(name).or_default() += 1.0;
    }
    let is_old = |name| steps.last().is_some_and(|newest| !newest.details.files.contains_key(name));
    let share = |(name, &bytes)| if is_old(name) { bytes as f64 / holders[name] } else { 0.0 };
    steps
        .iter()
        .map(|step| step.details.files.iter().map(share).fold(0.0, |sum, it| sum + it))
        .collect()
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

    #[test]
    fn a_rollback_thins_nothing_and_a_budget_of_bytes_spares_cheap_steps() {
        let budget = Budget { checkpoints: 100, bytes: 100 };
        let mut steps = run(&[1, 1, 1, 5000], budget);
        steps.push(StepRecord { number: 4, ..steps[0].clone() });
        assert_eq!(thin(steps, budget), []);

        let steps = run(&[1, 1, 500, 1, 1, 1, 1, 1, 500], budget);
        assert_eq!(Vec::from_iter(steps.iter().map(|step| step.number)), [0, 1, 4, 5, 6, 7, 8]);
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
