//! The messages from the daemon to a supervisor. Supervisors outlive daemon upgrades, so requests
//! may be added but never changed or removed.

use serde::{Deserialize, Serialize};

/// The name of the container's disk image in the slot's folder.
pub const DISK_FILE: &str = "live.raw";

/// Tells a supervisor to start its container. It is sent once, with the mounts: the template's
/// folder, the layers, and any others.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub layers: usize,
    pub cpus: u32,
    pub memory_bytes: u64,
    /// Whether the daemon has written [`DISK_FILE`]. If not, the slot's blank disk takes that name.
    pub has_disk: bool,
    /// The folder of the checkpoint to restore. With `None`, the agent starts afresh.
    pub checkpoint: Option<String>,
    /// If the container runs Buildah, how many of the layers after the first each image has.
    #[serde(default)]
    pub buildah_images: Option<Vec<usize>>,
}

/// A request on the control socket. Each connection carries one, as a line of JSON, and gets one
/// line of [`Reply`] back.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    IsRunning,
    Pause,
    Resume,
    /// Brings a paused container's [`DISK_FILE`] up to date.
    Flush,
    /// Writes a paused container's processes to a new `folder`, unless their memory exceeds
    /// `max_bytes`.
    Checkpoint {
        folder: String,
        #[serde(rename = "most_bytes")]
        max_bytes: u64,
    },
    /// Ends CRIU and removes the checkpoint's folder. The container stays paused.
    Release,
    /// After the reply, the supervisor streams a tar of the files that differ from the layers.
    Export,
}

/// Whether the container is running now, or why the request failed.
pub type Reply = Result<bool, String>;
