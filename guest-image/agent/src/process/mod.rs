//! Runs commands, with pipes or with a terminal.
//!
//! ```text
//!           exits            its output closes or falls quiet, or 2 s pass
//! running --------> exited ------------------------------------------------> ended --> forgotten
//!    |
//!    +-- deadline or SIGKILL: its whole cgroup is killed
//! ```
//!
//! A command that has exited has no deadline any more, so what it left in the background lives on.
//! What such a child writes after the end is read and dropped, so that it neither blocks nor gets
//! SIGPIPE.

mod backlog;
mod cgroup;
mod command;
mod exec;
mod pipe;
mod readers;
mod reaper;
mod script;
mod spawn;
mod systemd;
mod table;
pub mod wire;

pub use cgroup::{freeze_commands, set_up_cgroups};
pub use command::Command;
pub use exec::reset_signals;
pub use readers::Frames;
pub use spawn::StartOptions;
pub use systemd::{AGENTS_PROC, Systemd};
pub use table::Processes;
