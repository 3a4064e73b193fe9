//! Describes, writes and watches the guest's files. The agent acts as root: a request's user
//! decides only where relative paths start and who owns what is created.

pub mod entry;
pub mod metadata;
pub mod moving;
pub mod unfinished;
pub mod watch;
mod watchers;
pub mod writer;

pub use watchers::Watchers;
