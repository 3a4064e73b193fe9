//! What a sandbox does about each event. It has no I/O, so every case can be tested.

use jiff::Timestamp;
use sandboxd_common::Stop;
use sandboxd_store::{Cause, Keep, PausedTimeout, SandboxRecord};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// Its timeout has passed, or its retention if it is paused.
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
pub enum Action {
    /// The sandbox is already as the event needs it.
    Nothing,
    Refuse,
    /// Take a snapshot, and end the VM.
    Pause(Keep, Cause),
    /// The daemon had paused it. Record that it is now paused for its owner.
    PauseForOwner(Keep),
    Resume,
    /// Become paused, with the disk that its lost VM has left.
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
    Detach,
    /// Make another node its owner.
    HandOver,
}

/// When [`Event::Deadline`] comes. A paused sandbox may have no deadline.
pub fn deadline(record: &SandboxRecord) -> Option<Timestamp> {
    if record.seems_paused() { record.expires_at() } else { Some(record.end_at) }
}

pub fn decide(record: &SandboxRecord, event: Event) -> Action {
    let spec = &record.spec;
    let Some(paused) = &record.paused else {
        return match event {
            Event::Deadline => {
                spec.auto_pause.map_or(Action::End, |keep| Action::Pause(keep, Cause::Owner))
            }
            Event::Idle => Action::Pause(Keep::Memory, Cause::Idle),
            Event::Lost => Action::KeepDisk,
            Event::Reboot => Action::Reboot,
            Event::OverlayFull => Action::ReplaceVmm,
            Event::Kill => Action::End,
            Event::Stop(Stop::PauseSandboxes) => Action::Pause(Keep::Memory, Cause::Shutdown),
            Event::Stop(Stop::KeepSandboxes) => Action::Detach,
            Event::Pause(keep) => Action::Pause(keep, Cause::Owner),
            Event::Move => Action::Pause(Keep::Memory, Cause::Move),
            Event::Connect | Event::Traffic | Event::SetTimeout | Event::Arrival | Event::Ready => {
                Action::Nothing
            }
        };
    };
    match (event, if paused.cause.is_hidden() { Cause::Idle } else { paused.cause }) {
        (Event::Move, _) => Action::HandOver,
        (Event::Arrival, _) if paused.cause == Cause::Move => Action::Resume,
        (Event::Deadline, Cause::Idle) => {
            spec.auto_pause.map_or(Action::End, Action::PauseForOwner)
        }
        (Event::Deadline | Event::Kill, _) => Action::End,
        (Event::Stop(Stop::PauseSandboxes), _) if paused.timeout == PausedTimeout::Running => {
            Action::HoldTimeout
        }
        (Event::Stop(_), _) => Action::Detach,
        (Event::Pause(keep), Cause::Idle) => Action::PauseForOwner(keep),
        // Its owner would take a refusal to mean that it is safe from its timeout.
        (Event::Pause(keep), _) if paused.timeout != PausedTimeout::Off => {
            Action::PauseForOwner(keep)
        }
        (Event::Ready, _) if paused.timeout == PausedTimeout::Held => Action::ReleaseTimeout,
        (Event::Connect, _) => Action::Resume,
        // Anybody may send traffic, so traffic never boots a sandbox that has lost its memory.
        (Event::Traffic | Event::SetTimeout, _)
            if paused.keep == Keep::Disk && !paused.is_frozen =>
        {
            Action::Refuse
        }
        (Event::SetTimeout, Cause::Shutdown) => Action::Resume,
        (Event::Traffic, Cause::Idle | Cause::Shutdown) => Action::Resume,
        (Event::Traffic, Cause::Owner) if spec.auto_resume => Action::Resume,
        (Event::SetTimeout, Cause::Idle) | (Event::Idle | Event::Arrival | Event::Ready, _) => {
            Action::Nothing
        }
        (Event::Lost | Event::Reboot | Event::OverlayFull, _) => Action::Nothing,
        (Event::Pause(_) | Event::Traffic | Event::SetTimeout, _) => Action::Refuse,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use sandboxd_store::{Base, Paused, SandboxSpec};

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
        record.base = Some(Base::own("own".into()));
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
            let spec =
                SandboxSpec { auto_pause, auto_resume, retention_seconds, ..SandboxSpec::default() };
            let mut record = SandboxRecord { spec, ..SandboxRecord::default() };
            for (event, succeeds) in events {
                prop_assert_eq!(decide(&record, Event::Kill), Action::End);
                prop_assert!(matches!(decide(&record, Event::Connect), Action::Nothing | Action::Resume));
                if event == Event::Deadline && deadline(&record).is_none() {
                    continue;
                }
                let (action, is_running, seemed_paused) =
                    (decide(&record, event), record.paused.is_none(), record.seems_paused());
                let is_owners = record.paused.as_ref().is_some_and(|it| it.cause == Cause::Owner);
                let needs_vm = [Action::KeepDisk, Action::Reboot, Action::ReplaceVmm].contains(&action);
                prop_assert!(is_running || !(needs_vm || matches!(action, Action::Pause(..))));
                // Only its owner's pause saves it from a timeout that kills, and that always does.
                if auto_pause.is_none() && !is_owners {
                    let is_held = decide(&record, Event::Ready) == Action::ReleaseTimeout;
                    prop_assert!(is_held || deadline(&record).is_some_and(|at| at <= record.end_at));
                    prop_assert!(!matches!(event, Event::Pause(_)) || action != Action::Refuse);
                }
                prop_assert!(!is_running || !matches!(action, Action::PauseForOwner(_) | Action::Resume | Action::HandOver));
                // Being paused for idleness can't be told from running, and a deadline is acted on.
                prop_assert!(seemed_paused || action != Action::Refuse);
                prop_assert!(
                    event != Event::Deadline || !matches!(action, Action::Nothing | Action::Refuse)
                );
                if (event, action) == (Event::Traffic, Action::Resume) {
                    let Paused { keep, cause, .. } = record.paused.clone().unwrap();
                    prop_assert!(
                        keep == Keep::Memory
                            && cause != Cause::Crash
                            && (cause != Cause::Owner || auto_resume)
                    );
                }
                match action {
                    Action::End => {
                        let has_run_out = (seemed_paused && retention_seconds.is_some())
                            || (!is_owners && auto_pause.is_none());
                        prop_assert!(event == Event::Deadline && has_run_out);
                        break;
                    }
                    Action::Pause(keep, cause) if succeeds => pause(&mut record, keep, cause),
                    Action::PauseForOwner(keep) if succeeds => pause(&mut record, keep, Cause::Owner),
                    Action::KeepDisk => pause(&mut record, Keep::Disk, Cause::Crash),
                    Action::Reboot if !succeeds => pause(&mut record, Keep::Disk, Cause::Crash),
                    Action::ReleaseTimeout if succeeds => {
                        record.paused.as_mut().unwrap().timeout = PausedTimeout::Running;
                    }
                    Action::Resume if succeeds => record.paused = None,
                    _ => {}
                }
            }
        }
    }
}
