//! Tells valid API keys from others without asking the database, which a flood of wrong keys would
//! keep busy. This only decides who pays for a request. Its handler checks the key again.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use sandboxd_store::Store;

/// An unknown key causes the keys to be read again, at most this often.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// A known key does so this often, so that a removed one is forgotten.
const MAX_AGE: Duration = Duration::from_secs(60);
const RELOAD_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct KnownKeys {
    hashes: RwLock<HashSet<String>>,
    loaded_at: Mutex<Option<Instant>>,
}

impl KnownKeys {
    /// The key's hash, if it is valid.
    pub async fn find(&self, store: &Store, key: &[u8]) -> Option<String> {
        let hash = Store::hash_of_key(key);
        let is_known = self.hashes.read().contains(&hash);
        self.load(store, if is_known { MAX_AGE } else { RELOAD_INTERVAL }).await;
        self.hashes.read().contains(&hash).then_some(hash)
    }

    pub async fn load(&self, store: &Store, if_older_than: Duration) {
        {
            let mut loaded_at = self.loaded_at.lock();
            if loaded_at.is_some_and(|it| it.elapsed() < if_older_than) {
                return;
            }
            *loaded_at = Some(Instant::now());
        }
        if let Ok(Ok(hashes)) = tokio::time::timeout(RELOAD_TIMEOUT, store.key_hashes()).await {
            *self.hashes.write() = hashes.into_iter().collect();
        }
    }
}
