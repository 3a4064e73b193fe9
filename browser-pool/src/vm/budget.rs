//! Limits the sockets that the daemon relays for browsers' VMs, since each takes its memory and two
//! of its descriptors.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MAX_SOCKETS_OF_TEAM: usize = 8192;
const MAX_SOCKETS_IN_ALL: usize = 32_768;

/// How many more sockets the daemon may hold for all VMs, and for those of one team.
#[derive(Clone, Debug)]
pub struct Budget {
    all: Arc<Semaphore>,
    team: Arc<Semaphore>,
}

#[derive(Debug)]
pub struct Budgets {
    all: Arc<Semaphore>,
    teams: parking_lot::Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { all: Semaphore::new(MAX_SOCKETS_IN_ALL).into(), teams: Default::default() }
    }
}

impl Budgets {
    pub fn of(&self, team: &str) -> Budget {
        let mut teams = self.teams.lock();
        teams.retain(|_, budget| budget.strong_count() > 0);
        let known = teams.get(team).and_then(Weak::upgrade);
        let own = known.unwrap_or_else(|| Semaphore::new(MAX_SOCKETS_OF_TEAM).into());
        teams.insert(team.into(), Arc::downgrade(&own));
        Budget { all: self.all.clone(), team: own }
    }
}

impl Budget {
    pub(super) fn take(&self) -> Option<[OwnedSemaphorePermit; 2]> {
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_owned().ok();
        Some([take(&self.team)?, take(&self.all)?])
    }
}
