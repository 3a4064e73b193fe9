//! The egress process's state: what all sandboxes share, and each sandbox's rules and limits.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::dns::Resolver;
use super::fence::Fence;
use super::throttle::Throttle;
use super::{Rules, Settings};

pub struct Host {
    pub settings: Settings,
    pub fence: Fence,
    pub resolver: Resolver,
}

/// The rules and limits that apply to all of one sandbox's connections.
pub struct Gate {
    pub host: Arc<Host>,
    pub rules: watch::Sender<Rules>,
    pub outbound: Throttle,
    pub inbound: Throttle,
    /// Queues the guest's connections to its browser, which are passed to the daemon.
    pub callers: mpsc::Sender<OwnedFd>,
    connections: Arc<Semaphore>,
}

impl Gate {
    pub fn new(host: Arc<Host>, rules: Rules, callers: mpsc::Sender<OwnedFd>) -> Self {
        let rate = host.settings.max_mbit_per_second.get();
        Self {
            rules: watch::Sender::new(rules),
            outbound: Throttle::new(rate),
            inbound: Throttle::new(rate),
            connections: Arc::new(Semaphore::new(host.settings.max_connections.get() as usize)),
            host,
            callers,
        }
    }

    /// Returns a permit for one more connection, or `None` if the sandbox is at its limit.
    pub fn ticket(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    pub fn allows(&self, address: Ipv4Addr) -> bool {
        self.rules.borrow().allow_address(address)
    }

    /// Resolves when the rules no longer pass `test`.
    pub async fn revoked(&self, test: impl Fn(&Rules) -> bool) {
        // The sender is ours, so waiting can't fail.
        let _ = self.rules.subscribe().wait_for(|rules| !test(rules)).await;
    }
}
