//! What differs for a slot that holds a container. Its first process is a supervisor, which stays root.

use std::ffi::CStr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The hidden subcommand that must run one.
pub const SUPERVISOR_COMMAND: &str = "keeper";
/// The name that its process takes once it has a container.
pub const SUPERVISOR_NAME: &CStr = c"keeper";
/// How many users and groups each container has.
pub const CONTAINER_IDS: u32 = 65_536;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Containers {
    /// The host's id for the root of slot 0. Each later slot has the next range.
    pub first_id: u32,
    /// A supervisor mounts a copy of this ahead of need.
    pub blank_disk: PathBuf,
    pub criu_facts: Vec<u8>,
}

impl Containers {
    pub(crate) fn for_slot(&self, index: u32) -> Result<Self> {
        let first = u64::from(self.first_id) + u64::from(index) * u64::from(CONTAINER_IDS);
        // Some programs and file systems take ids for signed.
        let last = i32::try_from(first + u64::from(CONTAINER_IDS) - 1).ok();
        last.context("no ids are left for another container; lower container.first_id")?;
        Ok(Self { first_id: first.try_into()?, ..self.clone() })
    }
}

/// The daemon's second message to a supervisor, which comes with a detached mount for each target.
#[derive(Debug, Serialize, Deserialize)]
pub struct SupervisorGo<T> {
    pub start: T,
    pub targets: Vec<String>,
}
