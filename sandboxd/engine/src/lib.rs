//! Builds templates, admits and starts sandboxes, and runs one task for each until it ends.

mod admission;
mod create;
mod engine;
mod error;
mod guest;
mod machine;
mod metrics;
mod recover;
mod sandbox;
mod settings;
mod standby;
mod templates;

pub use create::{Create, Idempotency};
pub use engine::{Engine, Parts, Stop};
pub use error::Error;
pub use guest::{GuestBody, Unreachable};
pub use sandbox::Sandbox;
pub use settings::{BaseSettings, Limits, Settings, StartSettings};
