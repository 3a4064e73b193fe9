//! This node's sandboxes that have tasks. Most paused ones have none, and the scheduler finds
//! those.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use sandboxd_store::{Cause, Keep, Paused, Store, TeamId};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::handle::Sandbox;

const COUNT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Registry {
    sandboxes: RwLock<HashMap<String, Arc<Sandbox>>>,
    owned: Arc<Mutex<HashSet<String>>>,
    /// How many were paused when the database last said so.
    paused: AtomicU32,
    /// How many tasks have started or ended.
    changes: AtomicU64,
    /// Notified when a sandbox that has a deadline has come to rest on this node.
    pub deadlines_changed: Notify,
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
        let (sandboxes, owned, paused, changes, deadlines_changed) = Default::default();
        Arc::new(Self { sandboxes, owned, paused, changes, deadlines_changed, store })
    }

    /// Finds a sandbox of any team, if it has a task. One that runs always has.
    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    /// How many sandboxes are running, and how many were paused at the last [`Self::recount`].
    pub fn counts(&self) -> (usize, usize) {
        let sandboxes = self.sandboxes.read();
        let running = sandboxes.values().filter(|it| it.record().paused.is_none()).count();
        (running, self.paused.load(Ordering::Relaxed) as usize)
    }

    /// A number that rises whenever a sandbox gets or loses its task.
    pub fn changes(&self) -> u64 {
        self.changes.load(Ordering::Relaxed)
    }

    /// Like [`Self::counts`], after asking the database. If that is down, the last count stands.
    pub async fn recount(&self) -> (usize, usize) {
        if let Ok(Ok(paused)) = timeout(COUNT_TIMEOUT, self.store.count_own_paused()).await {
            self.paused.store(paused, Ordering::Relaxed);
        }
        self.counts()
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
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn remove(&self, id: &str) {
        self.sandboxes.write().remove(id);
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    /// Removes a sandbox if `is_unused` says so, given the number of its handles. Nobody can get
    /// one from the registry meanwhile.
    pub(crate) fn remove_if(&self, id: &str, is_unused: impl FnOnce(usize) -> bool) -> bool {
        let mut sandboxes = self.sandboxes.write();
        let is_removed = sandboxes.get(id).is_some_and(|it| is_unused(Arc::strong_count(it)))
            && sandboxes.remove(id).is_some();
        self.changes.fetch_add(is_removed.into(), Ordering::Relaxed);
        is_removed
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
