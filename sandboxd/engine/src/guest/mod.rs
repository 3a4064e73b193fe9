//! Talking to a guest. Whatever it answers is hostile: every reply that is read here has a limit.

mod control;
mod http;
mod link;
mod script;

pub use control::Control;
pub use http::{GuestBody, Http, Unreachable};
pub use link::Link;
pub use script::{Say, Script, Session};
