//! Builds users' templates, from the request to the row that says how the build ended. It
//! also pulls images, for builds and for sandboxes that start from one.
//!
//! ```text
//! a template's or an image's layers --+--> steps, in a VM --> its disk as one more layer --> capture
//!   `--> a Dockerfile, by Buildah ----'
//! ```
//!
//! The result of each arrow is cached, under a key that includes the id of the result before it.

mod archive;
mod base;
mod build;
mod builds;
mod cache;
mod dockerfile;
mod images;
mod log;
mod operator;
mod plan;
mod scope;
mod tools;
mod vm;
mod work;

pub use base::Base;
pub use builds::{Builds, NewBuild};
pub use cache::BuildCache;
pub use dockerfile::Dockerfile;
pub use images::{ImageName, Images};
pub use plan::{Parent, Plan, Step};
pub use tools::{BuildTools, Turns};
