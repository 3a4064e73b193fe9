//! Tells the daemon where a sandbox connects. The first of a kind is reported at once, and its
//! repeats are counted, so that a busy guest causes few messages.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use guest_protocol::UnseenExit;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::window::Direction;

/// Repeats and bytes are reported this often.
pub const INTERVAL: Duration = Duration::from_secs(10);
/// How many different things one sandbox can report in an interval.
const MAX_DISTINCT: usize = 1000;

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Activity {
        sandbox: String,
        activity: Activity,
        count: u64,
    },
    /// So many activities went unreported.
    Dropped {
        sandbox: String,
        count: u64,
    },
    Traffic {
        sent_bytes: u64,
        received_bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activity {
    Connection {
        protocol: Protocol,
        /// What the connection has named, or else the name that last resolved to its address.
        host: Option<String>,
        address: Option<Ipv4Addr>,
        port: Option<u16>,
        is_allowed: bool,
    },
    /// One whose TLS has been opened. `secrets` has the names of those that it was given.
    Request {
        method: String,
        host: String,
        port: u16,
        path: String,
        secrets: Vec<String>,
    },
    Exit(UnseenExit),
}

impl Activity {
    pub fn uses_secrets(&self) -> bool {
        matches!(self, Self::Request { secrets, .. } if !secrets.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Ping,
    Dns,
    /// TCP from the sandbox's browser.
    Browser,
}

pub(super) struct Reporter {
    /// A build's guest has none.
    sandbox: Option<String>,
    daemon: mpsc::Sender<Report>,
    /// Requests with secrets are kept apart, so that other traffic can't crowd them out.
    repeats: [Mutex<HashMap<Activity, u64>>; 2],
    dropped: AtomicU64,
    bytes: [AtomicU64; 2],
}

impl Reporter {
    pub fn new(sandbox: Option<String>, daemon: mpsc::Sender<Report>) -> Self {
        let (repeats, dropped, bytes) = Default::default();
        Self { sandbox, daemon, repeats, dropped, bytes }
    }

    pub fn note(&self, activity: Activity) {
        let mut repeats = self.repeats[usize::from(activity.uses_secrets())].lock();
        if let Some(count) = repeats.get_mut(&activity) {
            *count += 1;
        } else if repeats.len() < MAX_DISTINCT {
            repeats.insert(activity.clone(), 0);
            self.send(activity, 1);
        } else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn count(&self, direction: Direction, bytes: usize) {
        self.bytes[direction as usize].fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Ends an interval.
    pub fn flush(&self) {
        let repeats = self.repeats.iter().flat_map(|it| std::mem::take(&mut *it.lock()));
        repeats.filter(|it| it.1 > 0).for_each(|(it, count)| self.send(it, count));
        let take = |counter: &AtomicU64| counter.swap(0, Ordering::Relaxed);
        if let (Some(sandbox), count @ 1..) = (self.sandbox.clone(), take(&self.dropped))
            && self.daemon.try_send(Report::Dropped { sandbox, count }).is_err()
        {
            self.dropped.fetch_add(count, Ordering::Relaxed);
        }
        let [sent_bytes, received_bytes] =
            [Direction::Send, Direction::Receive].map(|it| take(&self.bytes[it as usize]));
        if sent_bytes + received_bytes > 0 {
            let _ = self.daemon.try_send(Report::Traffic { sent_bytes, received_bytes });
        }
    }

    fn send(&self, activity: Activity, count: u64) {
        if let Some(sandbox) = self.sandbox.clone()
            && self.daemon.try_send(Report::Activity { sandbox, activity, count }).is_err()
        {
            self.dropped.fetch_add(count, Ordering::Relaxed);
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.flush();
    }
}
