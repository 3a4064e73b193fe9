//! Moves the private memory of a jail's processes to a file and back, while the processes stay. So
//! their sockets, timers and devices stay too, and it works alike for a VMM, a container and a
//! browser. The host needs no swap space, which would be a setting of the whole machine.
//!
//! ```text
//!  swap out: freeze the cgroup -> write its pages to the file -> make each process discard them
//!  swap in:  write the pages back through /proc/<pid>/mem -> empty the file -> thaw the cgroup
//! ```
//!
//! The kernel lets only a process itself discard its pages, so it is made to call `madvise` under
//! `ptrace`. A tracer that dies then would take the processes with it. That is why a short-lived
//! process of its own, the swapper, does the swapping out, and outlives a daemon that crashes.
//!
//! The file is complete before any page is discarded, and is emptied only when all are back. A
//! daemon that finds a complete file can therefore always swap it in, even for the second time.
//!
//! [`map_over`] uses the same means to give a VMM an image's layers, and [`map_ranges`] to give it a
//! snapshot's pages.

mod extents;
mod file;
mod freezer;
mod inject;
mod layers;
mod pages;
mod remapper;
mod swapper;
mod timers;

pub use extents::{FileRange, map_ranges};
pub use file::{SwapFile, swap_in};
pub use freezer::Freezer;
pub use layers::map_over;
pub use remapper::{REMAPPER_COMMAND, RemapJob, run_remapper};
pub use swapper::{Job, Mode, Outcome, SWAPPER_COMMAND, run_swapper};

const PAGE: u64 = 4096;
const PAGE_BYTES: usize = 4096;
