//! Runs sandboxes on real VMs and containers. It starts them, from standbys where it can, watches
//! them, and takes their snapshots. A sandbox's task calls it through the traits of the crate
//! `sandbox`.

mod adopt;
mod browser_vm;
mod host;
mod machine_spec;
mod network;
mod samples;
mod standby;
mod start;
mod stopped;
mod vm;

pub use adopt::wanted_slots;
pub use browser_vm::BrowserVms;
pub use host::Host;
pub use network::Networks;
pub use samples::Sampler;
pub use sandboxd_governor::Pressure;
pub use sandboxd_machine::RunState;
pub use start::VmDriver;
