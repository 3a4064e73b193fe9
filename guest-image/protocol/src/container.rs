//! What the agent is given where it shares the host's kernel.

use serde::{Deserialize, Serialize};

/// Only root may enter it.
pub const OWN_FOLDER: &str = "/dev/.sandboxd";
pub const AGENT: &str = "/dev/.sandboxd/agent";
/// The files of the slot's memory cgroup, from v1 or from v2.
pub const MEMORY_STAT: &str = "/dev/.sandboxd/memory.stat";
pub const MEMORY_EVENTS: &str = "/dev/.sandboxd/memory.events";

/// How many processes and threads one user's commands may have.
pub const USER_THREADS: u32 = 2048;

/// The agent's only argument, as JSON. `/proc` has the host's figures.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Size {
    pub cpus: u32,
    pub memory_bytes: u64,
}
