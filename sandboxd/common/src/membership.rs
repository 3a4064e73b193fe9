//! What sandboxes need to know of their node's place in a cluster.

use std::future::pending;

use async_trait::async_trait;

#[async_trait]
pub trait Membership: std::fmt::Debug + Send + Sync {
    /// Whether a sandbox's disk may lie on another node.
    fn has_peers(&self) -> bool;

    /// Whether the operator is emptying this node, so that it takes no new sandbox.
    fn is_draining(&self) -> bool;

    /// Whether this node does the upkeep that one does for all. For some seconds after a change, two
    /// nodes may say so, or none.
    fn is_leader(&self) -> bool;

    /// Resolves while the node has no lease. Its VMs are frozen for that time.
    async fn lease_lapsed(&self);

    /// Resolves while the node has a lease.
    async fn lease_regained(&self);

    /// Asks for a paused sandbox to be moved, because this node has no room to resume it.
    fn request_move(&self, sandbox: &str);
}

/// A cluster of one node.
#[derive(Clone, Copy, Debug)]
pub struct Standalone;

#[async_trait]
impl Membership for Standalone {
    fn has_peers(&self) -> bool {
        false
    }

    fn is_draining(&self) -> bool {
        false
    }

    fn is_leader(&self) -> bool {
        true
    }

    async fn lease_lapsed(&self) {
        pending().await
    }

    async fn lease_regained(&self) {}

    fn request_move(&self, _: &str) {}
}
