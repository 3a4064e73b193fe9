//! Keeps the directory watches of clients that poll for events instead of streaming them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::task::AbortHandle;

use super::watch::Watch;
use crate::error::{Code, Error};

#[derive(Default)]
pub struct Watchers {
    count: AtomicU64,
    by_id: Mutex<HashMap<String, (Arc<Watch>, AbortHandle)>>,
}

impl Watchers {
    pub fn add(&self, watch: Arc<Watch>) -> String {
        // New directories have to be followed between polls too.
        let followed = watch.clone();
        let follower = tokio::spawn(async move {
            while followed.collect().await {
                followed.changed().await;
            }
        });
        let id = format!("w{}", self.count.fetch_add(1, Ordering::Relaxed));
        self.by_id.lock().insert(id.clone(), (watch, follower.abort_handle()));
        id
    }

    pub fn get(&self, id: &str) -> Result<Arc<Watch>, Error> {
        self.by_id.lock().get(id).map(|(watch, _)| watch.clone()).ok_or_else(|| unknown(id))
    }

    pub fn remove(&self, id: &str) -> Result<(), Error> {
        let (_, follower) = self.by_id.lock().remove(id).ok_or_else(|| unknown(id))?;
        follower.abort();
        Ok(())
    }
}

fn unknown(id: &str) -> Error {
    Error::new(Code::NotFound, format!("watcher '{id}' not found"))
}
