//! Finds the local files that a Dockerfile needs. The daemon builds it.

mod context;
mod ignore;
mod sources;

pub use self::context::{Context, Upload};
pub use self::sources::{archives, sources};
