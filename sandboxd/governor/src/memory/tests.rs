//! Runs the decisions against a model of a host, a tenth of a second at a time.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const MIB: i64 = 1 << 20;
const TICK: Duration = Duration::from_millis(100);
const RESERVE: i64 = 256 * MIB;
/// What all guests together can add in a tick, and what one can swap.
const GROWTH: i64 = 96 * MIB;
const SWAP_RATE: i64 = 64 * MIB;

fn host(available: i64) -> Host {
    Host { available, reserve: RESERVE, most_leaving: 2, can_swap: true, sleep_after: None }
}

fn awake(team: u8, mib: i64, seconds: u64, is_idle: bool) -> Entry<u8> {
    let awake_for = Duration::from_secs(seconds);
    let idle_for = is_idle.then_some(awake_for);
    let state =
        State::Awake { awake_for, idle_for, may_sleep: true, can_leave: true, can_trim: true };
    Entry { team, resident: mib * MIB, is_growing: false, state }
}

fn waiting(team: u8, mib: i64, seconds: u64, reason: Reason) -> Entry<u8> {
    let state = State::Waiting { need: mib * MIB, waited: Duration::from_secs(seconds), reason };
    Entry { team, resident: 0, is_growing: false, state }
}

fn steps(available_mib: i64, entries: &[Entry<u8>]) -> Vec<(usize, Step)> {
    let mut steps = Vec::from_iter(plan(host(available_mib * MIB), entries).steps);
    steps.sort_by_key(|step| step.0);
    steps
}

#[test]
fn each_step_comes_only_when_those_before_it_are_not_enough() {
    let entries = [awake(0, 50, 9, true), awake(0, 300, 9, false), awake(0, 300, 1, false)];
    assert_eq!(steps(600, &entries), []);
    assert_eq!(steps(500, &entries), [(0, Step::Trim)]);
    assert_eq!(steps(220, &entries), [(0, Step::Sleep)]);
    assert_eq!(steps(200, &entries), [(0, Step::Sleep), (1, Step::Yield)]);
}

#[test]
fn a_guest_with_only_timers_to_serve_gives_way_before_a_busy_one() {
    let mut entries = [awake(0, 300, 60, false), awake(0, 100, 1, true)];
    if let State::Awake { may_sleep, .. } = &mut entries[1].state {
        *may_sleep = false;
    }
    assert_eq!(steps(300, &entries), []);
    assert_eq!(steps(200, &entries), [(1, Step::SleepPastTimers)]);
}

#[test]
fn a_start_is_held_back_before_a_busy_guest_of_its_team_gives_way() {
    let entries = |seconds| [awake(0, 300, 60, false), waiting(0, 64, seconds, Reason::Start)];
    assert_eq!(steps(300, &entries(1)), []);
    assert_eq!(steps(300, &entries(5)), [(0, Step::Yield)]);
    assert_eq!(steps(330, &entries(0)), [(1, Step::Admit)]);
}

#[test]
fn a_team_that_holds_little_waits_for_no_turn_of_one_that_holds_much() {
    let busy =
        [awake(0, 400, 1, false), awake(0, 400, 0, false), waiting(0, 400, 90, Reason::Turn)];
    assert_eq!(steps(300, &busy), []);
    let with = |mib| [&busy[..], &[waiting(1, mib, 0, Reason::Woken)]].concat();
    assert_eq!(steps(300, &with(100))[..], [(0, Step::Yield), (3, Step::Admit)]);
    assert_eq!(steps(300, &with(300)), [(0, Step::Yield)]);
}

#[test]
fn the_last_guest_runs_on_and_one_that_is_too_large_gets_its_chance() {
    let last = [Entry { is_growing: true, ..awake(0, 900, 60, false) }];
    let planned = plan(host(10 * MIB), &last);
    assert!(planned.steps.is_empty() && planned.frozen.is_empty());
    assert_eq!(steps(500, &[waiting(0, 900, 0, Reason::Turn)]), [(0, Step::Admit)]);
}

/// It grows to its size, and then needs some more ticks of running.
struct Guest {
    entry: Entry<u8>,
    size: i64,
    swapped: i64,
    work: u32,
}

impl Guest {
    fn advance(&mut self, step: Option<Step>, is_frozen: bool, growth: i64) {
        let (entry, zero) = (&mut self.entry, Duration::ZERO);
        entry.state = match (entry.state, step) {
            (State::Awake { .. }, Some(Step::Yield)) => State::Leaving,
            (State::Waiting { need, .. }, Some(Step::Admit)) => State::Arriving { need },
            (state, step) => {
                assert_eq!(step, None);
                state
            }
        };
        match &mut entry.state {
            State::Awake { awake_for, .. } if is_frozen => *awake_for += TICK,
            State::Awake { awake_for, .. } => {
                *awake_for += TICK;
                entry.is_growing = entry.resident < self.size;
                entry.resident = self.size.min(entry.resident + growth);
                self.work -= u32::from(!entry.is_growing);
            }
            // Nothing is freed until all is written.
            State::Leaving if self.swapped + SWAP_RATE < entry.resident => {
                self.swapped += SWAP_RATE
            }
            State::Leaving => {
                let need = std::mem::take(&mut entry.resident);
                (self.swapped, entry.is_growing) = (0, false);
                entry.state = State::Waiting { need, waited: zero, reason: Reason::Turn };
            }
            State::Waiting { waited, .. } => *waited += TICK,
            State::Arriving { need: 0 } => entry.state = awake(0, 0, 0, false).state,
            State::Arriving { need } => {
                let read = SWAP_RATE.min(*need);
                (entry.resident, *need) = (entry.resident + read, *need - read);
            }
            State::Asleep | State::Trimming => unreachable!("no guest is idle"),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn busy_guests_of_any_teams_all_finish_and_never_run_the_host_out_of_memory(
        total in 800..3000_i64,
        guests in prop::collection::vec((0..3_u8, 16..500_i64, 1..200_u32), 1..20),
    ) {
        let guest = |&(team, size, work)| {
            Guest { entry: awake(team, 8, 0, false), size: size * MIB, swapped: 0, work }
        };
        let mut guests: Vec<_> = guests.iter().map(guest).collect();
        for tick in 0.. {
            guests.retain(|guest| guest.work > 0);
            let entries: Vec<_> = guests.iter().map(|guest| guest.entry.clone()).collect();
            let available = total * MIB - entries.iter().map(|it| it.resident).sum::<i64>();
            prop_assert!(available >= 0, "out of memory at tick {tick}");
            prop_assert!(tick < 10_000, "{} guests never finish", guests.len());
            if guests.is_empty() {
                break;
            }
            let planned = plan(host(available), &entries);
            let running = entries.iter().filter(|it| matches!(it.state, State::Awake { .. })).count();
            let growth = GROWTH / i64::try_from(running.max(1)).unwrap();
            for (index, guest) in guests.iter_mut().enumerate() {
                let step = planned.steps.get(&index).copied();
                guest.advance(step, planned.frozen.contains(&index), growth);
            }
        }
    }
}
