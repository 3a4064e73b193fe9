//! Builds templates, admits and starts sandboxes, and runs one task for each until it ends.

mod admission;
mod ballast;
mod builds;
mod cluster;
mod crash_point;
mod create;
mod engine;
mod error;
mod fork;
mod guest;
mod machine;
mod metrics;
mod name;
mod recover;
mod sandbox;
mod seed;
mod settings;
mod snapshots;
mod standby;
mod start;
mod templates;

pub use builds::{NewBuild, Parent, Plan, Step};
pub use cluster::{Child, Node};
pub use create::{Create, Idempotency};
pub use engine::{Engine, Parts, Stop};
pub use error::Error;
pub use guest::{GuestBody, Unreachable};
pub use name::{DEFAULT_TAG, Name};
pub use sandbox::{Connect, Live, Sandbox};
pub use settings::{
    BaseSettings, BuildSettings, Limits, PauseSettings, PoolSettings, Settings, StartSettings,
};
