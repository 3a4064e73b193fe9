//! The record of what teams and their sandboxes do, which is kept outside the guests.
//!
//! Whoever sees something happen tells the [`Recorder`], which never waits. It writes events in
//! batches, and adds up each team's usage. [`Webhooks`] sends them on from the database.

mod asker;
mod budget;
pub mod kind;
mod lifecycle;
mod meter;
mod network;
mod recorder;
mod retention;
mod settings;
mod summary;
mod usage;
mod webhooks;

pub use asker::{asker, note_asker, with_asker};
pub use recorder::Recorder;
pub use settings::Settings;
pub use summary::summary;
pub use usage::Metered;
pub use webhooks::{Webhooks, check_url};
