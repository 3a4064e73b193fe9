//! In a cluster, the database decides whether a team has room for one more VM. A node holds a claim
//! there until a sandbox's row counts that VM, or for as long as a VM with no row runs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_store::{Store, now};
use tokio::sync::Notify;
use tokio::time::timeout;

/// A claim that the network has held up may arrive after its release.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Claims {
    /// The next number, and those that are held.
    numbers: Mutex<(u64, BTreeSet<u64>)>,
    dropped: Notify,
}

/// Dropping this releases the claim.
#[derive(Debug)]
pub struct HeldClaim {
    claims: Arc<Claims>,
    pub number: u64,
    /// Whether a row has taken its place, so that nothing is left to release.
    pub is_recorded: bool,
}

impl Claims {
    pub fn new() -> Arc<Self> {
        // A claim of this node's last daemon may still be on its way, and has a lower one.
        let first = now().as_microsecond().cast_unsigned();
        Arc::new(Self { numbers: (first, BTreeSet::new()).into(), dropped: Notify::new() })
    }

    pub fn hold(self: &Arc<Self>) -> HeldClaim {
        let (next, held) = &mut *self.numbers.lock();
        let number = std::mem::replace(next, *next + 1);
        held.insert(number);
        HeldClaim { claims: self.clone(), number, is_recorded: false }
    }

    /// Releases all claims of this node's that are not held. It never returns.
    pub async fn keep_releasing(self: Arc<Self>, store: Store) {
        loop {
            let (next, held) = self.numbers.lock().clone();
            // While the database is down, others say so.
            let released = store.release_claims(next, &Vec::from_iter(held)).await;
            let wait = if released.is_ok() { SWEEP_INTERVAL } else { RETRY_DELAY };
            let _ = timeout(wait, self.dropped.notified()).await;
        }
    }
}

impl Drop for HeldClaim {
    fn drop(&mut self) {
        self.claims.numbers.lock().1.remove(&self.number);
        if !self.is_recorded {
            self.claims.dropped.notify_one();
        }
    }
}
