//! The process that serves one volume, or one of the host's folders, to all of a node's sandboxes
//! that mount it. It is unprivileged, and can reach no file outside that folder.
//!
//! It outlives the daemon, as VMMs do, so a restart interrupts no guest and loses no lock. The
//! daemon only passes it connections, and tells it how much the volume may grow.

mod export;
mod files;
mod leases;
mod locks;
mod ownership;
mod process;
mod session;
mod space;
#[cfg(test)]
mod tests;
mod trash;
mod tree;
mod volume;
mod wire;

pub use process::run;
pub use tree::{FILES, TRASH, set_up_top_folder};
pub use wire::{Grant, Order, Outcome, Report, Storage};
