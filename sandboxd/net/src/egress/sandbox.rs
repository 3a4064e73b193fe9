//! The egress process's state: what all sandboxes share, and each sandbox's rules and limits.

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::dns::Resolver;
use super::filter::AddressFilter;
use super::throttle::Throttle;
use super::{Rules, Settings};

pub struct SharedState {
    pub settings: Settings,
    pub filter: AddressFilter,
    pub resolver: Resolver,
}

/// The rules and limits that apply to all of one sandbox's connections.
pub struct SandboxState {
    pub shared: Arc<SharedState>,
    pub rules: watch::Sender<Rules>,
    pub outbound: Throttle,
    pub inbound: Throttle,
    /// The bytes by which the buffers of its connections may still grow.
    pub buffer_growth: Semaphore,
    /// Queues the guest's connections to its browser, which are passed to the daemon.
    pub browser_connections: mpsc::Sender<OwnedFd>,
    connections: Arc<Semaphore>,
}

impl SandboxState {
    pub fn new(
        shared: Arc<SharedState>,
        rules: Rules,
        browser_connections: mpsc::Sender<OwnedFd>,
    ) -> Self {
        let rate = shared.settings.max_mbit_per_second.get();
        Self {
            rules: watch::Sender::new(rules),
            outbound: Throttle::new(rate),
            inbound: Throttle::new(rate),
            buffer_growth: Semaphore::new(super::window::SHARED_BYTES),
            connections: Arc::new(Semaphore::new(shared.settings.max_connections.get() as usize)),
            shared,
            browser_connections,
        }
    }

    /// Returns a permit for one more connection, or `None` if the sandbox is at its limit.
    pub fn permit(&self) -> Option<OwnedSemaphorePermit> {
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
