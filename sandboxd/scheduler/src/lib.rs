//! Brings sandboxes into being on this node: by a create, by a fork, or from the rows that an
//! earlier daemon left. From then on, each sandbox's own task looks after it, except while
//! it is paused and unused.

mod create;
mod diff;
mod fork;
mod history;
mod recover;
mod resize;
mod resting;
mod snapshots;
mod teams;
mod upkeep;

use std::sync::Arc;

use sandboxd_common::KeyedLocks;
use sandboxd_sandbox::Services;
use sandboxd_store::TeamId;

pub use create::{Create, Idempotency};
pub use fork::{Fork, ForkPlacement};
pub use snapshots::NewSnapshot;

#[derive(Debug)]
pub struct Scheduler {
    services: Arc<Services>,
    /// Makes a team's creates that have the same Idempotency-Key take turns.
    idempotency_turns: KeyedLocks<(TeamId, String)>,
    /// Makes those who ask for the same resting sandbox take turns, so that its row is read once.
    loading: KeyedLocks<String>,
}

impl Scheduler {
    pub fn new(services: Services) -> Arc<Self> {
        let (idempotency_turns, loading) = Default::default();
        Arc::new(Self { services: services.into(), idempotency_turns, loading })
    }
}
