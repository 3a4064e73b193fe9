//! What the daemon and a server say to each other. A server may be of an earlier release than the
//! daemon, so nothing here may be changed or removed.

use serde::{Deserialize, Serialize};

/// What a server's folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Storage {
    Volume,
    HostFolder { is_writable: bool },
}

/// The first message on a connection to the server's socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// [`Report`]s follow, and each gets a [`Grant`], or none to end this. The server ends once it
    /// has no order left to carry out, and nothing to report.
    Control,
    /// Serves the connection that comes with this, until that closes. A guest's comes with a second
    /// one for recalls, and with a pidfd of its VMM. It replaces any session of the same name.
    Serve { name: String, is_writable: bool },
    /// Waits for the end of a session that an earlier daemon has started.
    Watch { name: String },
    /// Writes all files as a tar to the pipe that comes with this.
    Export,
    /// Ends all sessions for good, and deletes all files if they are a volume's.
    Empty,
    /// Measures the volume, since an earlier server has not reported all.
    Recount,
}

/// The answer to any order but the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Replaced,
    Failed(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// By how much the volume may grow before the next grant, counted from the last report.
    pub room: u64,
    /// What `df` shows.
    pub used_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// What a recount has found.
    pub size: Option<i64>,
    /// How much the volume has grown since that, or else since the last report.
    pub growth: i64,
    /// The room that a request is waiting for.
    pub wanted: u64,
    /// How many other orders it is carrying out.
    pub orders: usize,
}

impl Report {
    pub fn has_news(&self) -> bool {
        self.growth != 0 || self.size.is_some()
    }
}
