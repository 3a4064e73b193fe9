//! A running sandbox. One task owns it; everybody else queues requests and reads what it publishes.
//!
//! ```text
//!  create --> starting --> running --+-- killed, or its timeout passes --+
//!               |             ^      +-- its VMM exits or hangs ---------+--> ended --> forgotten
//!               v             |      +-- the daemon stops ---------------+
//!         no row, no trace    |      |
//!                             |      v  the daemon dies, or stops and keeps sandboxes
//!                             +-- unattended -- its VMM is gone at the next start --> ended
//! ```
//!
//! A change is in the database before it is acknowledged, so a daemon that dies loses none.

mod task;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use guest_protocol::{JournalEntry, Sample};
use hyper::body::Incoming;
use hyper::{Request, Response};
use jiff::Timestamp;
use parking_lot::RwLock;
use sandboxd_jail::inside;
use sandboxd_net::egress::Rules;
use sandboxd_snapshot::MemoryUse;
use sandboxd_store::{Network, SandboxRecord};
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::task::supervise;
use crate::Error;
use crate::guest::{Control, GuestBody, Http, Link, Unreachable};

const AGENT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Sandbox {
    record: RwLock<Arc<SandboxRecord>>,
    orders: mpsc::Sender<(Order, oneshot::Sender<Result<(), Error>>)>,
    link: Link,
    http: Http,
    pid: u32,
}

#[derive(Debug)]
enum Order {
    EndAt(Timestamp),
    EndNoSoonerThan(Timestamp),
    /// Only the fields on egress count.
    SetEgress(Network),
    Kill,
}

impl Sandbox {
    pub fn record(&self) -> Arc<SandboxRecord> {
        self.record.read().clone()
    }

    pub async fn end_at(&self, time: Timestamp) -> Result<(), Error> {
        self.order(Order::EndAt(time)).await
    }

    pub async fn end_no_sooner_than(&self, time: Timestamp) -> Result<(), Error> {
        self.order(Order::EndNoSoonerThan(time)).await
    }

    /// Replaces the egress rules. Open connections that the new ones forbid are reset.
    pub async fn set_egress(&self, network: Network) -> Result<(), Error> {
        self.order(Order::SetEgress(network)).await
    }

    /// Returns once the VMM has been sent its signal. Its slot is cleaned afterwards.
    pub async fn kill(&self) -> Result<(), Error> {
        self.order(Order::Kill).await
    }

    async fn order(&self, order: Order) -> Result<(), Error> {
        let (sender, done) = oneshot::channel();
        // If the task has ended, the sender is dropped here.
        let _ = self.orders.send((order, sender)).await;
        let ended = |_| {
            Error::NotFound(format!(
                "sandbox {} was not found: it has just ended",
                self.record().id
            ))
        };
        done.await.map_err(ended)?
    }

    /// Sends a user's request to a port of the guest.
    pub async fn send(
        &self,
        port: u16,
        request: Request<GuestBody>,
    ) -> Result<Response<Incoming>, Unreachable> {
        self.http.send(port, request).await
    }

    pub async fn ended(&self) {
        self.link.ended().await;
    }

    pub async fn samples(&self) -> Result<Vec<Sample>, Error> {
        self.ask("/metrics").await
    }

    pub async fn journal(&self) -> Result<Vec<JournalEntry>, Error> {
        self.ask("/journal").await
    }

    async fn ask<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        let call = async { Control::connect(&self.link).await?.get(path).await };
        let late = |_| anyhow!("the guest's agent did not answer in {AGENT_TIMEOUT:?}");
        Ok(tokio::time::timeout(AGENT_TIMEOUT, call).await.map_err(late)??)
    }

    /// What it costs the host.
    pub async fn memory(&self) -> Result<MemoryUse, Error> {
        let pid = self.pid;
        let used = tokio::task::spawn_blocking(move || MemoryUse::of(pid, inside::TEMPLATE)).await;
        Ok(used.map_err(anyhow::Error::from)?.context("reading the VMM's memory use")?)
    }
}

pub(crate) fn rules(network: &Network) -> Result<Rules, Error> {
    let internet = network.allow_internet_access.unwrap_or(true);
    Rules::parse(&network.allow_out, &network.deny_out, internet).map_err(Error::Invalid)
}
