//! Starts VMs in slots, and talks to the agents in their guests. Sandboxes, builds and templates
//! all use it. Whatever a guest answers is hostile, so every reply that is read here has a limit.
//!
//! Each phase of a VM is a type, so that no user gets a clone that still has the clock, the random
//! numbers or the token of all the others:
//!
//! ```text
//! Launcher::start --> AnonymousVm -- identify --> Machine
//!                       ^     |
//!                       +-----+ warm_up: it waits, paused, as a standby
//! ```

mod anonymous;
mod browser;
mod compare;
mod control;
mod guest;
mod http;
mod identity;
mod idle;
mod launcher;
mod link;
mod machine;
mod network;
mod reports;
mod script;
mod start_command;
mod text;
mod tls;
mod trust;

pub use anonymous::AnonymousVm;
pub use browser::Browser;
pub use browser_pool::Caller as BrowserCaller;
pub use compare::Comparison;
pub use control::{Control, GuestBody};
pub use guest::Guest;
pub use http::Unreachable;
pub use identity::Identity;
pub use launcher::{BOOT_TIMEOUT, Launcher, SlotOptions};
pub use link::{Link, RunState};
pub use machine::Machine;
pub use network::egress_rules;
pub use script::{OnLine, Script, Session};
pub use start_command::run_start_command;
pub use text::printable;
