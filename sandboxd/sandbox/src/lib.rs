//! One sandbox's life. A task owns each sandbox, and everybody else queues requests to it through a
//! [`Sandbox`] and reads what it publishes. So a pause, a kill and a timeout can't race.
//!
//! ```text
//!                              pause, timeout, idleness, or the daemon stops
//!  create --> running ----------------------------------------------------> paused
//!     |        |  ^  \-- its VM is lost, and its disk is kept ------------> |  |
//!     v        |  '------------------- connect, rollback or traffic --------'  | kill, retention, or
//!  no trace    | kill or timeout                                               | the timeout, unless
//!              '--------------------------------> ended <----------------------' its owner paused it
//! ```
//!
//! `policy` decides what to do about each event, and `task` does it. A pause or a resume that fails
//! changes nothing. A change is in the database before it is acknowledged, so a daemon that dies
//! loses none. In a cluster, a paused sandbox may pass to another node, where a new task owns it.
//!
//! A paused sandbox that nobody is using has no task. It rests in its row, and gets a new task when
//! it is needed.

mod driver;
mod handle;
mod policy;
mod registry;
mod steps;
mod task;
mod thinning;

pub use driver::{
    AfterSave, Driver, Observation, RestoreMode, Save, StartSource, Started, StoppedVm, Vm,
};
pub use handle::{Connect, DiskCopy, Pause, RollBack, Sandbox};
pub use registry::{OwnershipGuard, Registry};
pub use steps::Hold;
pub use task::{DiskReader, Resources, Services};
pub use thinning::history_bytes;
