//! What a sandbox does about each event. It has no I/O, so every case can be tested.

use jiff::Timestamp;
use sandboxd_store::{Cause, Keep, PausedTimeout, SandboxRecord};

use crate::Stop;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Deadline,
    Idle,
    /// Its VMM has exited or hangs, or its guest has powered off.
    Lost,
    Reboot,
    /// Its overlay is about as long as its VMM can address.
    OverlayFull,
    /// The daemon serves requests.
    Ready,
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
    /// The daemon had paused it, and it is now paused for its owner.
    Own(Keep),
    Resume,
    /// Be paused with the disk that its VM has left.
    KeepDisk,
    /// Boot from that disk.
    Reboot,
    /// Go on in a new VMM, from a snapshot of this moment.
    ReplaceVmm,
    /// Make its timeout stand still, or let that run again.
    HoldTimeout,
    ReleaseTimeout,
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
            Event::Lost => Move::KeepDisk,
            Event::Reboot => Move::Reboot,
            Event::OverlayFull => Move::ReplaceVmm,
            Event::Kill => Move::End,
            Event::Stop(Stop::PauseSandboxes) => Move::Pause(Keep::Memory, Cause::Shutdown),
            Event::Stop(Stop::KeepSandboxes) => Move::Leave,
            Event::Pause(keep) => Move::Pause(keep, Cause::Owner),
            Event::Move => Move::Pause(Keep::Memory, Cause::Move),
            Event::Connect | Event::Traffic | Event::SetTimeout | Event::Arrival | Event::Ready => {
                Move::Stay
            }
        };
    };
    match (event, if paused.cause.is_hidden() { Cause::Idle } else { paused.cause }) {
        (Event::Move, _) => Move::HandOver,
        (Event::Arrival, _) if paused.cause == Cause::Move => Move::Resume,
        (Event::Deadline, Cause::Idle) => lifecycle.auto_pause.map_or(Move::End, Move::Own),
        (Event::Deadline | Event::Kill, _) => Move::End,
        (Event::Stop(Stop::PauseSandboxes), _) if paused.timeout == PausedTimeout::Running => {
            Move::HoldTimeout
        }
        (Event::Stop(_), _) => Move::Leave,
        (Event::Pause(keep), Cause::Idle) => Move::Own(keep),
        // Its owner would take a refusal to mean that it is safe from its timeout.
        (Event::Pause(keep), _) if paused.timeout != PausedTimeout::Off => Move::Own(keep),
        (Event::Ready, _) if paused.timeout == PausedTimeout::Held => Move::ReleaseTimeout,
        (Event::Connect, _) => Move::Resume,
        // Anybody may send traffic, so it never brings back less than was there.
        (Event::Traffic | Event::SetTimeout, _) if paused.keep == Keep::Disk => Move::Refuse,
        (Event::SetTimeout, Cause::Shutdown) => Move::Resume,
        (Event::Traffic, Cause::Idle | Cause::Shutdown) => Move::Resume,
        (Event::Traffic, Cause::Owner) if lifecycle.auto_resume => Move::Resume,
        (Event::SetTimeout, Cause::Idle) | (Event::Idle | Event::Arrival | Event::Ready, _) => {
            Move::Stay
        }
        (Event::Lost | Event::Reboot | Event::OverlayFull, _) => Move::Stay,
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
        Event::Reboot,
        Event::OverlayFull,
        Event::Ready,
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
        record.mark_paused(cause, keep, None);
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
            let mut record = SandboxRecord { lifecycle, ..SandboxRecord::default() };
            for (event, succeeds) in events {
                prop_assert_eq!(decide(&record, Event::Kill), Move::End);
                prop_assert!(matches!(decide(&record, Event::Connect), Move::Stay | Move::Resume));
                if event == Event::Deadline && deadline(&record).is_none() {
                    continue;
                }
                let (step, is_running, seemed_paused) =
                    (decide(&record, event), record.paused.is_none(), record.seems_paused());
                let is_owners = record.paused.as_ref().is_some_and(|it| it.cause == Cause::Owner);
                let needs_vm = [Move::KeepDisk, Move::Reboot, Move::ReplaceVmm].contains(&step);
                prop_assert!(is_running || !(needs_vm || matches!(step, Move::Pause(..))));
                // Only its owner's pause saves it from a timeout that kills, and that always does.
                if auto_pause.is_none() && !is_owners {
                    let is_held = decide(&record, Event::Ready) == Move::ReleaseTimeout;
                    prop_assert!(is_held || deadline(&record).is_some_and(|at| at <= record.end_at));
                    prop_assert!(!matches!(event, Event::Pause(_)) || step != Move::Refuse);
                }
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
                        let has_run_out = (seemed_paused && retention_seconds.is_some())
                            || (!is_owners && auto_pause.is_none());
                        prop_assert!(event == Event::Deadline && has_run_out);
                        break;
                    }
                    Move::Pause(keep, cause) if succeeds => pause(&mut record, keep, cause),
                    Move::Own(keep) if succeeds => pause(&mut record, keep, Cause::Owner),
                    Move::KeepDisk => pause(&mut record, Keep::Disk, Cause::Crash),
                    Move::Reboot if !succeeds => pause(&mut record, Keep::Disk, Cause::Crash),
                    Move::ReleaseTimeout if succeeds => {
                        record.paused.as_mut().unwrap().timeout = PausedTimeout::Running;
                    }
                    Move::Resume if succeeds => record.paused = None,
                    _ => {}
                }
            }
        }
    }
}
