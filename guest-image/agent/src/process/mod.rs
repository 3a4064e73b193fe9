//! Runs commands, with pipes or with a terminal.
//!
//! ```text
//!           exits            pipes close, or it had a terminal or was signalled
//! running --------> exited ----------------------------------------------------> ended
//!    |                 |                                                           |
//!    +-----------------+-- deadline or SIGKILL: its whole cgroup is killed         | 30 s
//!                                                                             forgotten
//! ```
//!
//! A command that has ended has no deadline any more, so a server that it left in the background,
//! with its output redirected, lives on.

mod cgroup;
mod command;
mod exec;
mod pipe;
mod reaper;
mod spawn;
mod table;
pub mod wire;

pub use cgroup::{freeze_commands, set_up_cgroups};
pub use command::{Command, Frames};
pub use spawn::StartOptions;
pub use table::Processes;
