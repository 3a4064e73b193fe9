//! What the daemon tells a supervisor. Keepers outlive daemons, so orders may only be added.

use serde::{Deserialize, Serialize};

/// In the slot's folder.
pub const DISK_FILE: &str = "live.raw";

/// It comes once, with the mounts: the template's folder, the layers, and any other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub layers: usize,
    pub cpus: u32,
    pub memory_bytes: u64,
    /// Whether the daemon has written [`DISK_FILE`]. If not, the slot's blank disk becomes that.
    pub has_disk: bool,
    /// The folder of a checkpoint. With none, the agent starts anew.
    pub checkpoint: Option<String>,
}

/// One to a connection, as a line of JSON, which a line of [`Reply`] answers.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    IsRunning,
    Pause,
    Resume,
    /// Brings a paused container's [`DISK_FILE`] up to date.
    Flush,
    /// Writes a paused container's processes to a new folder, unless they hold more than that.
    Checkpoint {
        folder: String,
        most_bytes: u64,
    },
    /// Ends CRIU and removes that folder. The container stays paused.
    Release,
    /// After the reply comes a tar of what the disk has over the layers.
    Export,
}

/// Whether the container runs now, or why the order failed.
pub type Reply = Result<bool, String>;
