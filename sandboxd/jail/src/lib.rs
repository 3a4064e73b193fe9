//! Jails for VMMs and containers, which are built in advance and reused. Jails for browsers are in
//! [`browser`].
//!
//! A *slot* is a uid, a cgroup, a network namespace and a folder. A ready slot also has a process
//! that waits inside all of those, in its own root file system, to become a VMM or a container's
//! supervisor.
//!
//! ```text
//!  new or cleaned          take           launch             drop
//! ----------------> ready ------> ReadySlot ------> Jailed ---------> cleaning --+--> ready
//!                                     |               ^                  ^       |
//!                                     +-- drop -------|------------------+       +--> destroyed, if it is
//!                                                     |                               spare or not provably clean
//!                        found at start, with an owner
//! ```
//!
//! Only building or cleaning a slot produces a [`ReadySlot`], so a used slot can't be handed out. A
//! slot whose VMM is lost becomes a [`StoppedSlot`], which keeps its files until it is destroyed.

pub mod apparmor;
pub mod browser;
mod budget;
mod cgroup;
mod config;
mod confine;
mod freezer;
mod handle;
mod inventory;
mod jailed;
mod jailer;
mod job;
mod log;
mod meter;
mod mount;
mod pool;
mod process;
mod refusals;
pub mod root;
mod seccomp;
mod side_cgroup;
mod slot;
mod stopped;
mod supervisor;
mod throttle;

pub use budget::{Headroom, MemoryBudget};
pub use cgroup::{Hierarchy, Limits};
pub use config::Config;
pub use confine::{
    close_from, confine_converter, confine_file_server, confine_pager, confine_service, limit,
    unshare_mounts,
};
pub use freezer::{Freezer, kill_all, remove_pagers_cgroup};
pub use handle::{CpuShare, JailHandle};
pub use inventory::Counts;
pub use jailed::{Activity, Jailed, Launch, ReadySlot};
pub use jailer::{JAILER_COMMAND, Setup, inside, run_jailer};
pub use meter::Meter;
pub use mount::Mount;
pub use pool::{Found, SlotPool, Wanted, jailed_pids, leases};
pub use process::cpu_time;
pub use refusals::Refusals;
pub use sandboxd_sys::landlock_version;
pub use side_cgroup::SideCgroup;
pub use slot::Lease;
pub use stopped::StoppedSlot;
pub use supervisor::{
    CONTAINER_IDS, Containers, SUPERVISOR_COMMAND, SUPERVISOR_NAME, StartRequest,
};
pub use throttle::{Device, Transfers};

/// Creates a folder that a jailed process can enter, whatever the daemon's umask.
pub fn create_open_dir(path: &std::path::Path) -> std::io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    std::fs::create_dir(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755))
}
