//! Settings and messages for slots that hold containers. The first process of such a slot is a
//! supervisor, which stays root.

use std::ffi::CStr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The hidden subcommand that must run the supervisor.
pub const SUPERVISOR_COMMAND: &str = "keeper";
/// The process name that a supervisor takes once it has a container. A later daemon recognizes
/// running supervisors by it, so it must not change.
pub const SUPERVISOR_NAME: &CStr = c"keeper";
/// How many users and groups each container has.
pub const CONTAINER_IDS: u32 = 65_536;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Containers {
    /// The host uid and gid of the container's root in slot 0. Each later slot gets the next range
    /// of ids.
    pub first_id: u32,
    /// An empty disk image. Each supervisor mounts a copy in advance, to keep that off the start
    /// path.
    pub blank_disk: PathBuf,
    /// CRIU's cache of the kernel's features, the content of `criu.kdat`.
    #[serde(rename = "criu_facts")]
    pub criu_kdat: Vec<u8>,
}

impl Containers {
    pub(crate) fn for_slot(&self, index: u32) -> Result<Self> {
        let first = u64::from(self.first_id) + u64::from(index) * u64::from(CONTAINER_IDS);
        // Some programs and file systems treat ids as signed.
        let last = i32::try_from(first + u64::from(CONTAINER_IDS) - 1).ok();
        last.context("no ids are left for another container; lower container.first_id")?;
        Ok(Self { first_id: first.try_into()?, ..self.clone() })
    }
}

/// The daemon's second message to a supervisor, which comes with a detached mount for each target.
#[derive(Debug, Serialize, Deserialize)]
pub struct StartRequest<T> {
    pub start: T,
    pub targets: Vec<String>,
}
