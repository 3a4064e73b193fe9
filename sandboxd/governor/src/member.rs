//! One jail under the governor, and the state that its task, the governor's thread and its owner
//! share.

use std::sync::Arc;
use std::thread::Thread;
use std::time::Instant;

use sandboxd_jail::JailHandle;
use sandboxd_machine::{Link, RunState};
use sandboxd_runtime::DiskFile;
use sandboxd_store::TeamId;
use sandboxd_swap::Freezer;
use tokio::sync::watch;

use crate::memory::{Reason, Step};

#[derive(Debug)]
pub struct Member {
    pub team: TeamId,
    pub jail: JailHandle,
    pub freezer: Freezer,
    /// None for a browser that has no VM.
    pub guest: Option<Guest>,
    pub state: watch::Sender<State>,
    /// The governor's thread.
    pub monitor: Thread,
    pub span: tracing::Span,
}

#[derive(Debug)]
pub struct Guest {
    pub link: Link,
    pub disk: DiskFile,
    pub is_container: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Awake {
        since: Instant,
    },
    /// It is carrying out this step, and may end up awake or not.
    Leaving {
        step: Step,
        awake_since: Instant,
    },
    Asleep,
    Waiting {
        since: Instant,
        reason: Reason,
    },
    Arriving {
        since: Instant,
        reason: Reason,
    },
    /// Its jail has ended, or is left for the next daemon.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct State {
    pub phase: Phase,
    /// From just before a swapper starts until all pages are back. It must not be thawed meanwhile.
    pub is_swapped: bool,
    pub swapped_bytes: u64,
    /// How many [`Awake`] guards it has.
    pub pins: u32,
    pub is_growing_too_fast: bool,
    pub disk_hold: DiskHold,
    /// Whether its VMM has stopped it at a write that found the disk full.
    pub has_found_disk_full: bool,
    /// It is not asked to sleep or trim before the first time, nor to yield before the second.
    pub retry_idle_at: Instant,
    pub retry_any_at: Instant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DiskHold {
    #[default]
    None,
    /// Its team has used its share, or the disk is nearly full. It may still be saved.
    Share,
    /// A write could fail.
    Full,
}

impl State {
    /// With `swapped_bytes`, the jail is swapped in and thawed before it counts as awake.
    pub fn new(swapped_bytes: Option<u64>) -> Self {
        let since = Instant::now();
        Self {
            phase: match swapped_bytes {
                None => Phase::Awake { since },
                Some(_) => Phase::Waiting { since, reason: Reason::Turn },
            },
            is_swapped: swapped_bytes.is_some(),
            swapped_bytes: swapped_bytes.unwrap_or(0),
            pins: 0,
            is_growing_too_fast: false,
            disk_hold: DiskHold::None,
            has_found_disk_full: false,
            retry_idle_at: since,
            retry_any_at: since,
        }
    }

    pub fn waits_for_disk(&self) -> bool {
        self.disk_hold == DiskHold::Full || (self.disk_hold == DiskHold::Share && self.pins == 0)
    }

    pub fn run_state(&self) -> RunState {
        match self.phase {
            _ if self.waits_for_disk() => RunState::WaitingForDisk,
            Phase::Asleep => RunState::Asleep,
            Phase::Leaving { step: Step::Sleep | Step::Trim, .. } if self.is_swapped => {
                RunState::Asleep
            }
            _ if self.is_swapped || self.is_growing_too_fast => RunState::WaitingForMemory,
            _ => RunState::Awake,
        }
    }
}

impl Member {
    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn is_vm(&self) -> bool {
        self.guest.as_ref().is_some_and(|guest| !guest.is_container)
    }

    /// Changes its state, and freezes or thaws its jail to match.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| {
            let before = *state;
            if before.phase != Phase::Gone {
                change(state);
            }
            if *state == before {
                return false;
            }
            let run_state = state.run_state();
            // A swapper freezes it by itself, and thaws it for a moment.
            let is_frozen = run_state != RunState::Awake;
            if !state.is_swapped
                && (before.is_swapped || is_frozen != (before.run_state() != RunState::Awake))
                && state.phase != Phase::Gone
                && let Err(error) = self.freezer.set(is_frozen)
            {
                tracing::warn!(parent: &self.span, "freezing or thawing it: {error}");
            }
            match &self.guest {
                // Whoever waits for the guest must find out that it is gone.
                Some(guest) if state.phase == Phase::Gone => {
                    guest.link.set_run_state(RunState::Awake)
                }
                Some(guest) => guest.link.set_run_state(run_state),
                None => {}
            }
            true
        });
    }

    pub async fn wait_until(&self, test: impl Fn(&State) -> bool) {
        // The sender is ours, so waiting can't fail.
        let _ = self.state.subscribe().wait_for(test).await;
    }
}

/// Keeps a sandbox's VM under the governor. Dropping it leaves the VM as it is, asleep or not.
#[derive(Debug)]
pub struct Governed(pub(crate) Option<Arc<Member>>);

/// Keeps a VM's memory where a snapshot can read it.
#[derive(Debug)]
pub struct Awake(Option<Arc<Member>>);

impl Governed {
    /// Wakes the VM, which may have to wait for room, and keeps it from sleeping. Returns `None` if
    /// it must stay frozen until the data folder has room.
    pub async fn keep_awake(&self) -> Option<Awake> {
        let guard = Awake(self.0.clone());
        if let Some(member) = &self.0 {
            member.update(|state| {
                state.pins += 1;
                if let Phase::Waiting { reason, .. } = &mut state.phase {
                    *reason = Reason::Woken;
                }
            });
            member.monitor.unpark();
            let is_awake = |state: &State| matches!(state.phase, Phase::Awake { .. } | Phase::Gone);
            member.wait_until(|state| is_awake(state) || state.disk_hold == DiskHold::Full).await;
            let state = member.state();
            return (is_awake(&state) && state.disk_hold != DiskHold::Full).then_some(guard);
        }
        Some(guard)
    }

    /// How much of its memory is on disk.
    pub fn swapped_bytes(&self) -> u64 {
        self.0.as_ref().map_or(0, |member| member.state().swapped_bytes)
    }

    /// Says that its VMM has stopped it at a write, so that it is frozen until there is room.
    pub fn note_disk_full(&self) {
        self.0.iter().for_each(|member| member.update(|state| state.has_found_disk_full = true));
    }
}

impl Drop for Governed {
    fn drop(&mut self) {
        self.0.iter().for_each(|member| member.update(|state| state.phase = Phase::Gone));
        // Its slot can be cleaned only when the thread has let go of it.
        self.0.iter().for_each(|member| member.monitor.unpark());
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.iter().for_each(|member| member.update(|state| state.pins -= 1));
    }
}
