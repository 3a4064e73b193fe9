//! The running and paused sandboxes that this node owns.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use sandboxd_common::{Error, Result};
use sandboxd_store::{Cause, Keep, Paused, Store, TeamId};

use crate::handle::Sandbox;

#[derive(Debug)]
pub struct Registry {
    sandboxes: RwLock<HashMap<String, Arc<Sandbox>>>,
    owned: Arc<Mutex<HashSet<String>>>,
    store: Store,
}

/// Ensures that a sandbox has at most one task. It is taken before the sandbox's row names this
/// node, and held until the task has made its last write.
#[derive(Debug)]
pub struct OwnershipGuard {
    owned: Arc<Mutex<HashSet<String>>>,
    id: String,
}

impl Drop for OwnershipGuard {
    fn drop(&mut self) {
        self.owned.lock().remove(&self.id);
    }
}

impl Registry {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self { sandboxes: RwLock::default(), owned: Arc::default(), store })
    }

    /// Finds a sandbox of any team.
    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().get(id).cloned()
    }

    /// Finds a sandbox of this team. Another team's is reported like one that never existed.
    pub async fn of_team(&self, team: &TeamId, id: &str) -> Result<Arc<Sandbox>> {
        match self.find(id) {
            Some(sandbox) if sandbox.record().team == *team => Ok(sandbox),
            _ => Err(Error::NotFound(self.explain_missing(Some(team), id).await)),
        }
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    /// How many sandboxes are running, and how many are paused.
    pub fn counts(&self) -> (usize, usize) {
        let sandboxes = self.sandboxes.read();
        let paused = sandboxes.values().filter(|sandbox| sandbox.record().paused.is_some()).count();
        (sandboxes.len() - paused, paused)
    }

    /// Says that a sandbox was not found, in the words that E2B's clients look for, and why. What
    /// follows a semicolon in the reason may quote the guest, so only its team gets that.
    pub async fn explain_missing(&self, team: Option<&TeamId>, id: &str) -> String {
        let record = self.store.sandbox(id).await.ok().flatten();
        let record = record.filter(|record| team.is_none_or(|team| record.team == *team));
        let reason = record.and_then(|record| match (record.ended, record.paused) {
            (Some(ended), _) => Some(ended.reason),
            (None, paused) => paused.as_ref().map(explain_pause),
        });
        match (reason, team) {
            (None, _) => format!("sandbox {id} was not found"),
            (Some(reason), Some(_)) => format!("sandbox {id} was not found: {reason}"),
            (Some(reason), None) => format!("sandbox {id} was not found: {}", public_part(&reason)),
        }
    }

    /// Returns none if somebody holds the guard already.
    pub fn take_ownership(&self, id: &str) -> Option<OwnershipGuard> {
        let is_free = self.owned.lock().insert(id.into());
        is_free.then(|| OwnershipGuard { owned: self.owned.clone(), id: id.into() })
    }

    /// The sandboxes whose guards are held, which includes those that are starting or ending.
    pub fn owned_ids(&self) -> HashSet<String> {
        self.owned.lock().clone()
    }

    pub(crate) fn add(&self, sandbox: Arc<Sandbox>) {
        self.sandboxes.write().insert(sandbox.record().id.clone(), sandbox);
    }

    pub(crate) fn remove(&self, id: &str) {
        self.sandboxes.write().remove(id);
    }
}

/// The part of a reason that anybody may be told.
pub fn public_part(reason: &str) -> &str {
    reason.split(';').next().unwrap_or_default()
}

fn explain_pause(paused: &Paused) -> String {
    match (paused.cause, &paused.fault) {
        (Cause::Crash, Some(fault)) if paused.keep == Keep::Memory => format!(
            "it is paused, and connect resumes it as it was at its last pause or rollback, \
             because {fault}"
        ),
        (_, Some(fault)) if paused.keep == Keep::Memory => {
            format!("it is paused and can't resume, after {fault}")
        }
        (_, Some(fault)) => {
            format!("it is paused, and connect boots it from its disk, because {fault}")
        }
        (_, None) => "it is paused, and connect resumes it".into(),
    }
}
