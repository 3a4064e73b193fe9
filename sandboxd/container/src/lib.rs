//! Containers in slots. A *supervisor* is to a container what a VMM is to a VM: the slot's first
//! process, which serves requests on the control socket and outlives the daemon.
//!
//! ```text
//! supervisor    root on the host, in the slot's cgroup and network namespace
//!  |- CRIU      for the length of a checkpoint or a restore
//!  `- agent     root only in its user namespace; its other namespaces are its own too
//!      `- commands
//! ```
//!
//! Every mount is in the supervisor's mount namespace and every process in its PID namespace, so
//! the kernel removes them all when the supervisor dies. The container has no way to reach the
//! supervisor.

mod buildah;
mod cgroup;
mod criu;
mod disk;
mod init;
mod layers;
mod loop_device;
mod root;
mod seccomp;
mod supervisor;
mod supervisor_root;
mod wire;

pub use criu::{BOOT_ID_FILE, Trust, run_probe, share_pages};
pub use disk::MOUNTED;
pub use layers::Layers;
pub use loop_device::open_loop_control;
pub use supervisor::run_supervisor;
pub use wire::{DISK_FILE, Reply, Request, Start};
