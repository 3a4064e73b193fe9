//! The egress process's state: what a team's sandboxes share, and each sandbox's rules and limits.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc, watch};

use super::credentials::Loaded;
use super::dns::Resolver;
use super::filter::AddressFilter;
use super::report::{Activity, Protocol, Reporter};
use super::throttle::Throttle;
use super::window::Direction;
use super::{Rules, Settings};

/// How many of a sandbox's connections may have their HTTP parsed at once. Each has large buffers.
const MAX_PARSED: usize = 128;
const MAX_NAMES: usize = 512;

pub struct SharedState {
    pub settings: Settings,
    pub filter: AddressFilter,
    pub resolver: Resolver,
    pub credentials: Mutex<Option<Arc<Loaded>>>,
}

impl SharedState {
    pub fn credentials(&self) -> io::Result<Arc<Loaded>> {
        self.credentials.lock().clone().ok_or_else(|| io::Error::other("no secrets are loaded yet"))
    }

    /// Whether traffic to this address needs no proxy of the operator's.
    pub fn is_direct(&self, address: Ipv4Addr) -> bool {
        let is_allowed =
            || self.settings.allow.iter().any(|it| it.contains(&std::net::IpAddr::V4(address)));
        self.settings.proxy.is_none() || (is_allowed() && address != super::dns::BEHIND_PROXY)
    }
}

/// The rules and limits that apply to all of one sandbox's connections.
pub struct SandboxState {
    pub shared: Arc<SharedState>,
    pub rules: watch::Sender<Rules>,
    pub reporter: Reporter,
    pub outbound: Throttle,
    inbound: Throttle,
    /// The bytes by which the buffers of its connections may still grow.
    pub buffer_growth: Semaphore,
    /// Queues the guest's connections to its browser, which are passed to the daemon.
    pub browser_connections: mpsc::Sender<OwnedFd>,
    connections: Arc<Semaphore>,
    parsed: Semaphore,
    /// What the guest has looked up, by address.
    names: Mutex<HashMap<Ipv4Addr, String>>,
}

impl SandboxState {
    pub fn new(
        shared: Arc<SharedState>,
        rules: Rules,
        reporter: Reporter,
        browser_connections: mpsc::Sender<OwnedFd>,
    ) -> Self {
        let rate = shared.settings.max_mbit_per_second.get();
        Self {
            rules: watch::Sender::new(rules),
            outbound: Throttle::new(rate),
            inbound: Throttle::new(rate),
            buffer_growth: Semaphore::new(super::window::SHARED_BYTES),
            connections: Arc::new(Semaphore::new(shared.settings.max_connections.get() as usize)),
            parsed: Semaphore::new(MAX_PARSED),
            names: Mutex::default(),
            reporter,
            shared,
            browser_connections,
        }
    }

    /// Returns a permit for one more connection, or `None` if the sandbox is at its limit.
    pub fn permit(&self) -> Option<OwnedSemaphorePermit> {
        self.connections.clone().try_acquire_owned().ok()
    }

    pub fn permit_to_parse(&self) -> io::Result<SemaphorePermit<'_>> {
        self.parsed.try_acquire().map_err(io::Error::other)
    }

    /// Counts bytes for or from a server, and waits until the limit on bandwidth lets them pass.
    pub async fn pay(&self, direction: Direction, bytes: usize) {
        self.reporter.count(direction, bytes);
        match direction {
            Direction::Send => self.outbound.acquire(bytes).await,
            Direction::Receive => self.inbound.acquire(bytes).await,
        }
    }

    pub fn remember(&self, addresses: impl Iterator<Item = Ipv4Addr>, name: &str) {
        let mut names = self.names.lock();
        if names.len() >= MAX_NAMES {
            names.clear();
        }
        names.extend(addresses.take(MAX_NAMES).map(|address| (address, name.into())));
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.names.lock().get(&address).cloned()
    }

    /// Decides on UDP or a ping, which no proxy carries, and reports that.
    pub async fn admits_datagrams(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        let is_allowed = self.allows(address)
            && self.shared.is_direct(address)
            && self.shared.filter.admits(address).await;
        let (protocol, host) =
            (port.map_or(Protocol::Ping, |_| Protocol::Udp), self.name_of(address));
        let address = Some(address);
        self.reporter.note(Activity::Connection { protocol, host, address, port, is_allowed });
        is_allowed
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
