//! This node's lease, and what it knows of the others.
//!
//! A node counts its lease from before it asked for it, and the database from when it gave it. So
//! a node has frozen its sandboxes well before another may take them. It thaws them if it gets its
//! lease back, which it does unless another has found it down meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use async_trait::async_trait;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use sandboxd_common::Membership;
use sandboxd_jail::Freezer;
use sandboxd_store::{Candidate, NodeRecord, Report, Store};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::clock::uptime;
use crate::node_list::NodeList;
use crate::pager::Pager;

const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error(
    "this node was cut off for longer than its lease, and others have its sandboxes; it joins \
     again, empty, at its next start"
)]
pub struct Expelled;

#[derive(Debug)]
pub struct Members {
    store: Store,
    session: String,
    lease: Duration,
    /// The [`uptime`] at which the lease lapses.
    until: watch::Sender<Duration>,
    /// Since when it has reached the database with no gap.
    steady_since: Mutex<Option<Duration>>,
    nodes: RwLock<NodeList>,
    /// Keeps an older answer from replacing a newer one.
    reading: tokio::sync::Mutex<()>,
    /// Whether a node has gone down since this one last took over from those.
    must_inherit: AtomicBool,
    inherited: AtomicU64,
    freezer: Freezer,
    pager: Arc<Pager>,
    /// The sandboxes that have asked to be moved to another node.
    move_requests: Mutex<Vec<String>>,
    move_requested: Notify,
}

impl Members {
    pub(crate) async fn join(
        store: Store,
        candidate: Candidate,
        lease: Duration,
        freezer: Freezer,
        pager: Arc<Pager>,
    ) -> Result<Self> {
        let asked_at = uptime();
        store.join(&candidate, lease).await?;
        let members = Self {
            nodes: RwLock::new(NodeList::new(store.node())),
            reading: Default::default(),
            must_inherit: true.into(),
            inherited: 0.into(),
            store,
            session: candidate.session,
            lease,
            until: watch::Sender::new(asked_at + lease),
            steady_since: None.into(),
            freezer,
            pager,
            move_requests: Mutex::default(),
            move_requested: Notify::new(),
        };
        members.read(&[]).await.map(|()| members)
    }

    pub fn name(&self) -> &str {
        self.store.node()
    }

    pub fn interval(&self) -> Duration {
        self.lease / 12
    }

    pub(crate) fn nodes(&self) -> RwLockReadGuard<'_, NodeList> {
        self.nodes.read()
    }

    pub fn node(&self, name: &str) -> Option<NodeRecord> {
        self.nodes().get(name).cloned()
    }

    /// The other nodes that are up.
    pub fn others(&self) -> Vec<NodeRecord> {
        self.nodes().all().filter(|it| it.is_up && it.name != self.name()).cloned().collect()
    }

    pub async fn refresh(&self) -> Result<()> {
        let names = self.nodes.write().next_names();
        self.read(&names).await
    }

    /// Reads the nodes of these names, and all that have joined, left or changed their state.
    pub async fn read(&self, names: &[String]) -> Result<()> {
        // While the database is down, callers must not wait for one failure after another.
        let _turn = timeout(READ_TIMEOUT, self.reading.lock()).await.map_err(|_| {
            sandboxd_store::Error::Unavailable(anyhow!("it is slow to list the nodes"))
        })?;
        let number = self.nodes().number;
        let changes = self.store.node_changes(number, names).await?;
        self.must_inherit.fetch_or(self.nodes.write().apply(changes), SeqCst);
        Ok(())
    }

    /// Renews the lease and thaws the slots, so all that is in them must be this node's own. It
    /// may fail with [`Expelled`].
    pub async fn renew(&self, report: &Report) -> Result<()> {
        let asked_at = uptime();
        let renewal = timeout(self.lease / 3, self.store.renew(&self.session, self.lease, report));
        let steady_since = self.steady_since.lock().take().filter(|_| self.has_lease());
        ensure!(renewal.await??, Expelled);
        *self.steady_since.lock() = steady_since.or(Some(asked_at));
        let until = asked_at + self.lease;
        if let Err(error) = self.pager.extend(until).await {
            tracing::error!("no pager guards the lease: {error:#}");
        }
        if uptime() < until {
            self.freezer.set(false)?;
        }
        self.until.send_replace(until);
        Ok(())
    }

    /// Takes over from the nodes that are down. After an outage of the database all leases have
    /// lapsed, so each node first gets half a lease to renew its own.
    pub async fn inherit(&self) -> Result<()> {
        let is_steady = self.steady_since.lock().is_some_and(|it| uptime() > it + self.lease / 2);
        if is_steady && self.nodes().has_silent_node() {
            for name in self.store.find_down(self.lease / 4).await? {
                tracing::warn!(node = name, "a node has lost its lease, and is now down");
            }
        }
        // A sandbox may be handed to a node that has just gone down, so the leader keeps looking.
        let is_due = self.must_inherit.swap(false, SeqCst) || self.is_leader();
        if is_due && !self.is_draining() && self.nodes().has_down_node() {
            return self.take_sandboxes_of_down_nodes().await;
        }
        Ok(())
    }

    pub async fn take_sandboxes_of_down_nodes(&self) -> Result<()> {
        let taken = self.store.inherit().await;
        // It may have taken them although it seems to have failed.
        self.inherited.fetch_add(taken.as_ref().map_or(1, |count| *count), SeqCst);
        Ok(taken.map(drop)?)
    }

    /// A number that rises whenever it may have taken sandboxes of other nodes.
    pub(crate) fn inherited(&self) -> u64 {
        self.inherited.load(SeqCst)
    }

    pub fn has_lease(&self) -> bool {
        uptime() < *self.until.borrow()
    }

    pub async fn next_move_requests(&self) -> Vec<String> {
        self.move_requested.notified().await;
        std::mem::take(&mut self.move_requests.lock())
    }

    /// Freezes the slots whenever the lease lapses, and never returns. The pager does the same, in
    /// case this process is dead or stopped.
    pub async fn keep_fencing(&self) {
        loop {
            self.lease_lapsed().await;
            tracing::error!("this node's lease has lapsed, so its sandboxes are frozen");
            if let Err(error) = self.freezer.set(true) {
                tracing::error!("freezing them: {error}");
            }
            self.lease_regained().await;
            tracing::info!("this node has its lease again");
        }
    }

    /// Lets the other nodes take its sandboxes at once. None of them may be running.
    pub async fn leave(&self) -> Result<()> {
        Ok(self.store.leave(&self.session).await?)
    }
}

#[async_trait]
impl Membership for Members {
    fn has_peers(&self) -> bool {
        true
    }

    fn is_draining(&self) -> bool {
        self.nodes().get(self.name()).is_some_and(|node| node.is_draining)
    }

    fn is_leader(&self) -> bool {
        self.nodes().is_leader()
    }

    async fn lease_lapsed(&self) {
        loop {
            let until = *self.until.borrow();
            match until.checked_sub(uptime()) {
                Some(left) => sleep(left).await,
                None => return,
            }
        }
    }

    async fn lease_regained(&self) {
        let _ = self.until.subscribe().wait_for(|until| uptime() < *until).await;
    }

    fn request_move(&self, sandbox: &str) {
        self.move_requests.lock().push(sandbox.into());
        self.move_requested.notify_one();
    }
}
