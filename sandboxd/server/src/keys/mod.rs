//! The API keys that are valid, and the tokens that have been handed to their holders.
//!
//! A guest knows only its sandbox's own secrets. A client gets *tokens* in their place: each is
//! derived from a secret and from the client's key, and the proxy exchanges it for the secret. So
//! removing a key ends the access that was got with it, and no other.
//!
//! The keys are kept in memory, so that no traffic to a sandbox waits for the database.

mod key;
mod table;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use guest_protocol::{Access, SignedUrl, secrets_match};
use parking_lot::RwLock;
use sandboxd_store::{KeyRecord, Store, TeamId, now};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use self::key::{Grant, Key, Signature};
pub use self::table::KeyTable;

/// A key that is unknown may be new. A flood of wrong ones causes no more queries than this allows.
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
const USE_INTERVAL: Duration = Duration::from_secs(60);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Keys {
    store: Store,
    table: RwLock<Arc<KeyTable>>,
    /// When the database was last asked, and whether it answered.
    asked: Mutex<(Instant, bool)>,
    operator_key: String,
    /// The keys whose use is being recorded.
    noting: Arc<parking_lot::Mutex<HashSet<String>>>,
}

impl Keys {
    /// How soon a removed key or a suspended team is noticed.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(500);

    pub async fn load(store: Store, operator_key: String) -> sandboxd_store::Result<Arc<Self>> {
        let operator = Key::of_operator(&operator_key);
        let table = KeyTable::empty(operator).updated(&store).await?.expect("it had no version");
        let (table, asked) = (Arc::new(table).into(), (Instant::now(), true).into());
        Ok(Arc::new(Self { store, table, asked, operator_key, noting: Arc::default() }))
    }

    /// It never returns.
    pub async fn keep_fresh(self: Arc<Self>) {
        loop {
            sleep(Self::POLL_INTERVAL).await;
            self.update(&mut *self.asked.lock().await).await;
        }
    }

    pub fn table(&self) -> Arc<KeyTable> {
        self.table.read().clone()
    }

    /// Searches the table. If that finds nothing, it searches one that is newer than this call,
    /// unless the database is down.
    pub async fn find<T>(&self, search: impl Fn(&KeyTable) -> Option<T>) -> Option<T> {
        if let found @ Some(_) = search(&self.table()) {
            return found;
        }
        let (arrived, mut asked) = (Instant::now(), self.asked.lock().await);
        if let (at, true) = *asked
            && at < arrived
        {
            tokio::time::sleep_until(at + LEAST_INTERVAL).await;
            self.update(&mut asked).await;
        }
        drop(asked);
        search(&self.table())
    }

    async fn update(&self, asked: &mut (Instant, bool)) {
        let (began, old) = (Instant::now(), self.table());
        let updated = timeout(QUERY_TIMEOUT, old.updated(&self.store)).await;
        *asked = (began, matches!(updated, Ok(Ok(_))));
        if let Ok(Ok(Some(new))) = updated {
            old.revoke_all_but(&new);
            *self.table.write() = new.into();
        }
    }

    /// Records in the background that a key has been used, unless that was recorded a moment ago.
    pub fn note_use(&self, key: &KeyRecord) {
        let is_recent = |at| now().duration_since(at).unsigned_abs() < USE_INTERVAL;
        if key.last_used_at.is_none_or(|at| !is_recent(at))
            && self.noting.lock().insert(key.id.clone())
        {
            let (store, noting, id) = (self.store.clone(), self.noting.clone(), key.id.clone());
            tokio::spawn(async move {
                // If this fails, a later request tries again.
                if store.note_key_use(&id).await.is_err() {
                    sleep(USE_INTERVAL).await;
                }
                noting.lock().remove(&id);
            });
        }
    }

    pub fn is_operator(&self, given: &[u8]) -> bool {
        secrets_match(given, self.operator_key.as_bytes())
    }

    /// The name of the team that the operator acts for with this API key, if it is the operator's.
    pub fn operators_team<'a>(&self, given: &'a [u8]) -> Option<&'a str> {
        let (key, team) = str::from_utf8(given).ok()?.split_once(':')?;
        self.is_operator(key.as_bytes()).then_some(team)
    }

    /// Checks a token that a client shows for one of a sandbox's secrets.
    pub async fn check(&self, team: &TeamId, secret: &str, token: &[u8]) -> Option<Grant> {
        self.find(|table| table.check(team, secret, token)).await
    }

    pub async fn check_signature(
        &self,
        team: &TeamId,
        secret: &str,
        url: &SignedUrl,
    ) -> Option<(Grant, Access)> {
        self.find(|table| table.check_signature(team, secret, &Signature::of(url))).await
    }
}
