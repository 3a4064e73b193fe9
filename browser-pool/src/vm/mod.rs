//! A browser in a VM.
//!
//! ```text
//!  root daemon                    |  the VM, which has no way out
//!  pool --- channels --- `host` --+-- TCP -- `guest` --- channels --- service, in its jail
//! ```
//!
//! No descriptor can pass into a VM, so each channel and each socket becomes a TCP connection, which
//! the host opens. Beyond a few short messages, the daemon only copies bytes.

mod budget;
mod guest;
mod host;
mod protocol;
mod reseed;
mod template;

pub use self::budget::{Budget, Budgets};
pub use self::guest::serve;
pub use self::host::{Connector, Relay};
pub use self::protocol::PORT;
pub use self::template::{COMMAND, TemplateFiles, program};
