//! The state that all requests share.

use std::sync::Arc;

use anyhow::Result;
use guest_protocol::Identity;
use parking_lot::Mutex;

use crate::error::{Code, Error};
use crate::files::Watchers;
use crate::identity::Machine;
use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::process::Processes;

pub struct Agent {
    identity: Mutex<Option<Arc<Identity>>>,
    machine: Machine,
    pub journal: Journal,
    pub metrics: Metrics,
    pub processes: Processes,
    pub watchers: Watchers,
}

impl Agent {
    pub fn new() -> Result<Self> {
        Ok(Self {
            identity: Mutex::default(),
            machine: Machine::open()?,
            journal: Journal::default(),
            metrics: Metrics::default(),
            processes: Processes::default(),
            watchers: Watchers::default(),
        })
    }

    /// Until the daemon has sent an identity there is no token to check, so envd serves nobody.
    pub fn identity(&self) -> Result<Arc<Identity>, Error> {
        let identity = self.identity.lock().clone();
        identity.ok_or_else(|| Error::new(Code::Unavailable, "the sandbox is still starting"))
    }

    /// Becomes a new sandbox, with no record of what ran before.
    pub fn assume(&self, identity: Identity) -> Result<()> {
        self.machine.apply(&identity)?;
        self.journal.clear();
        self.metrics.clear();
        self.processes.forget_ended();
        *self.identity.lock() = Some(Arc::new(identity));
        Ok(())
    }
}
