//! The file system. The agent acts as root: a request's user decides only where relative paths
//! start and who owns what is created.

mod compose;
mod download;
mod entry;
mod form;
mod metadata;
mod rpc;
mod transfer;
mod upload;
mod watch;
mod watchers;
mod writer;

pub use compose::compose;
pub use download::download;
pub use rpc::routes;
pub use upload::upload;
pub use watchers::Watchers;
