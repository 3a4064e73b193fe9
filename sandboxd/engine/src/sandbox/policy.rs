//! What a sandbox does about each event. It has no I/O, so every case can be tested.

use jiff::Timestamp;
use sandboxd_store::{Cause, Keep, SandboxRecord};

use crate::Stop;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Deadline,
    Idle,
    /// Its VMM has exited or hangs.
    Lost,
    Stop(Stop),
    Pause(Keep),
    Connect,
    Traffic,
    SetTimeout,
    Kill,
    /// It is to go to another node.
    Move,
    /// It is paused for a move, on a node that should run it.
    Arrival,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    /// It is as the event needs it.
    Stay,
    Refuse,
    /// Take a snapshot, and end the VM.
    Pause(Keep, Cause),
    /// It was paused for being idle, and is now paused for its owner.
    Own(Keep),
    Resume,
    /// Be paused at its own last snapshot.
    FallBack,
    End,
    /// Leave it as it is for the next daemon.
    Leave,
    HandOver,
}

/// When [`Event::Deadline`] comes.
pub fn deadline(record: &SandboxRecord) -> Option<Timestamp> {
    if record.seems_paused() { record.expires_at() } else { Some(record.end_at) }
}

pub fn decide(record: &SandboxRecord, event: Event) -> Move {
    let lifecycle = &record.lifecycle;
    let Some(paused) = &record.paused else {
        return match event {
            Event::Deadline => {
                lifecycle.auto_pause.map_or(Move::End, |keep| Move::Pause(keep, Cause::Owner))
            }
            Event::Idle => Move::Pause(Keep::Memory, Cause::Idle),
            Event::Lost if record.base.as_ref().is_some_and(|base| base.is_own) => Move::FallBack,
            Event::Lost | Event::Kill => Move::End,
            Event::Stop(Stop::PauseSandboxes) => Move::Pause(Keep::Memory, Cause::Shutdown),
            Event::Stop(Stop::KeepSandboxes) => Move::Leave,
            Event::Pause(keep) => Move::Pause(keep, Cause::Owner),
            Event::Move => Move::Pause(Keep::Memory, Cause::Move),
            Event::Connect | Event::Traffic | Event::SetTimeout | Event::Arrival => Move::Stay,
        };
    };
    match (event, if paused.cause.is_hidden() { Cause::Idle } else { paused.cause }) {
        (Event::Move, _) => Move::HandOver,
        (Event::Arrival, _) if paused.cause == Cause::Move => Move::Resume,
        (Event::Deadline, Cause::Idle) => lifecycle.auto_pause.map_or(Move::End, Move::Own),
        (Event::Deadline | Event::Kill, _) => Move::End,
        (Event::Stop(_), _) => Move::Leave,
        (Event::Pause(keep), Cause::Idle) => Move::Own(keep),
        (Event::Connect, _) => Move::Resume,
        // Anybody may send traffic, so it never brings back less than was there.
        (Event::Traffic | Event::SetTimeout, _) if paused.keep == Keep::Disk => Move::Refuse,
        (Event::SetTimeout, Cause::Shutdown) => Move::Resume,
        (Event::Traffic, Cause::Idle | Cause::Shutdown) => Move::Resume,
        (Event::Traffic, Cause::Owner) if lifecycle.auto_resume => Move::Resume,
        (Event::SetTimeout, Cause::Idle) | (Event::Idle | Event::Lost | Event::Arrival, _) => {
            Move::Stay
        }
        (Event::Pause(_) | Event::Traffic | Event::SetTimeout, _) => Move::Refuse,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use sandboxd_store::{Base, Lifecycle, Paused};

    use super::*;

    const EVENTS: &[Event] = &[
        Event::Deadline,
        Event::Idle,
        Event::Lost,
        Event::Stop(Stop::PauseSandboxes),
        Event::Stop(Stop::KeepSandboxes),
        Event::Pause(Keep::Memory),
        Event::Pause(Keep::Disk),
        Event::Connect,
        Event::Traffic,
        Event::SetTimeout,
        Event::Move,
        Event::Arrival,
    ];

    fn pause(record: &mut SandboxRecord, keep: Keep, cause: Cause) {
        record.paused = Some(Paused { at: Timestamp::UNIX_EPOCH, cause, keep, fault: None });
        record.base = Some(Base { snapshot: "own".into(), is_own: true, is_mapped: false });
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default()
        })]

        /// Any pause or resume may fail, which changes nothing.
        #[test]
        fn no_order_of_events_jams_a_sandbox_or_loses_what_its_owner_has_saved(
            auto_pause in prop::option::of(select(&[Keep::Memory, Keep::Disk][..])),
            auto_resume: bool,
            retention_seconds: Option<u32>,
            events in prop::collection::vec((select(EVENTS), prop::bool::weighted(0.8)), 0..40),
        ) {
            let lifecycle =
                Lifecycle { auto_pause, auto_resume, retention_seconds, ..Lifecycle::default() };
            let (mut record, mut was_saved) =
                (SandboxRecord { lifecycle, ..SandboxRecord::default() }, false);
            for (event, succeeds) in events {
                prop_assert_eq!(decide(&record, Event::Kill), Move::End);
                prop_assert!(matches!(decide(&record, Event::Connect), Move::Stay | Move::Resume));
                if event == Event::Deadline && deadline(&record).is_none() {
                    continue;
                }
                let (step, is_running, seemed_paused) =
                    (decide(&record, event), record.paused.is_none(), record.seems_paused());
                prop_assert!(is_running || !matches!(step, Move::Pause(..) | Move::FallBack));
                prop_assert!(!is_running || !matches!(step, Move::Own(_) | Move::Resume | Move::HandOver));
                // Being paused for idleness can't be told from running, and a deadline is acted on.
                prop_assert!(seemed_paused || step != Move::Refuse);
                prop_assert!(
                    event != Event::Deadline || !matches!(step, Move::Stay | Move::Refuse)
                );
                if (event, step) == (Event::Traffic, Move::Resume) {
                    let Paused { keep, cause, .. } = record.paused.clone().unwrap();
                    prop_assert!(
                        keep == Keep::Memory
                            && cause != Cause::Crash
                            && (cause != Cause::Owner || auto_resume)
                    );
                }
                match step {
                    Move::End => {
                        let has_run_out = if seemed_paused {
                            retention_seconds.is_some()
                        } else {
                            auto_pause.is_none()
                        };
                        prop_assert!(
                            (event == Event::Deadline && has_run_out)
                                || (event == Event::Lost && !was_saved)
                        );
                        break;
                    }
                    Move::Pause(keep, cause) if succeeds => pause(&mut record, keep, cause),
                    Move::Own(keep) if succeeds => pause(&mut record, keep, Cause::Owner),
                    Move::FallBack => pause(&mut record, Keep::Memory, Cause::Crash),
                    Move::Resume if succeeds => record.paused = None,
                    _ => {}
                }
                was_saved |= record.paused.is_some();
            }
        }
    }
}
