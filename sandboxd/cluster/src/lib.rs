//! All that knows of other nodes. Outside a cluster, nothing here runs.
//!
//! - [`Cluster`] is a node's lease, its links to the other nodes, and the exchange of artifacts
//!   with them and with the bucket.
//! - [`Replicator`] opens templates and snapshots on whichever node they are, and uploads this
//!   node's own.
//! - [`Node`] places sandboxes, moves them, and takes over those of nodes that are down.

mod bucket;
mod bucket_backup;
mod chunk;
mod clock;
mod cluster;
mod device;
mod exchange;
mod file_store;
mod members;
mod node;
mod node_list;
mod pager;
mod peers;
mod placement;
mod rdma;
#[cfg(test)]
mod release_fixtures;
mod replication;
mod settings;
mod source;

pub use bucket::probe_bucket;
pub use bucket_backup::BucketBackup;
pub use cluster::{Cluster, JoinOptions};
pub use device::format_device;
pub use members::{Expelled, Members};
pub use node::{BuildCount, Child, Node, NodeParts};
pub use pager::{Launcher, PagerOptions, run_pager};
pub use peers::{NotSent, Peers};
pub use replication::Replicator;
pub use settings::{S3Settings, Settings};
