//! Init's duty: collects every dead child, ours or an orphan, and reports on ours.

use std::collections::HashMap;
use std::io;

use parking_lot::Mutex;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{RwLock, RwLockReadGuard, oneshot};

#[derive(Default)]
pub struct Reaper {
    watched: Mutex<HashMap<u32, oneshot::Sender<WaitStatus>>>,
    gate: RwLock<()>,
}

/// While this lives, no child is collected. So a child that dies at once is still reported.
pub struct Hold<'a> {
    reaper: &'a Reaper,
    _gate: RwLockReadGuard<'a, ()>,
}

impl Hold<'_> {
    pub fn watch(self, pid: u32) -> oneshot::Receiver<WaitStatus> {
        let (sender, receiver) = oneshot::channel();
        self.reaper.watched.lock().insert(pid, sender);
        receiver
    }
}

impl Reaper {
    pub async fn hold(&self) -> Hold<'_> {
        Hold { reaper: self, _gate: self.gate.read().await }
    }

    /// Returns only if it can't start.
    pub async fn run(&self) -> io::Error {
        let mut deaths = match signal(SignalKind::child()) {
            Ok(deaths) => deaths,
            Err(error) => return error,
        };
        loop {
            deaths.recv().await;
            let _gate = self.gate.write().await;
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let pid = pid.as_raw_pid().cast_unsigned();
                if let Some(watcher) = self.watched.lock().remove(&pid) {
                    let _ = watcher.send(status);
                }
            }
        }
    }
}
