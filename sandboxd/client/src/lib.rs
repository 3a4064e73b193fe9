//! A client of the daemon's public API. [`Client`] has the calls that need an API key, and
//! [`Guest`] those that go to a sandbox's ports. It trusts nothing that a guest sends.

mod client;
mod error;
mod events;
mod guest;
mod history;
mod http;
mod process;
mod sandboxes;
mod secrets;
mod templates;
mod volumes;

pub use reqwest::StatusCode;

pub use self::client::Client;
pub use self::error::{Error, Result};
pub use guest_protocol::INTERPRETER_PORT;

pub use self::guest::{Entry, Guest};
pub use self::history::{Attempt, Bisection, Forks, Outcome};
pub use self::http::{bytes, messages, open};
pub use self::process::{Event, Input, Process, Size, Spawn};
pub use self::volumes::VolumeFiles;
