//! These settings apply to all the slots of one pool.

use std::path::PathBuf;

use crate::Refusals;
use crate::supervisor::Containers;

#[derive(Clone, Debug)]
pub struct Config {
    /// Holds a folder for each slot. Its path also names the cgroups, so it must be canonical.
    pub folder: PathBuf,
    /// Every jail's root: the VMM, its libraries, and a mount point for each path in `inside`.
    pub root: PathBuf,
    /// The devices from the host's `/dev` that a VMM gets in addition to `null` and `urandom`.
    pub devices: Vec<String>,
    /// Settings for container slots, or `None` if the slots are for VMMs.
    pub containers: Option<Containers>,
    /// The path of the `nft` program.
    pub nft: PathBuf,
    /// Slot `n` runs with the uid `first_uid + n`.
    pub first_uid: u32,
    pub spare: usize,
    /// If set, records the system calls that seccomp refuses to VMMs.
    pub refusals: Option<Refusals>,
}
