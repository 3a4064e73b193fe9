//! Keeps one task for each row that names this node, however the row came to.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::Request;
use parking_lot::Mutex;
use sandboxd_store::Cause;
use tokio::time::{Instant, sleep};

use crate::sandbox::supervise;
use crate::{Engine, Error, Sandbox};

const TIMEOUT: Duration = Duration::from_secs(3);

/// The ids of the sandboxes that this daemon is answerable for.
#[derive(Debug, Default)]
pub(crate) struct Tickets(Arc<Mutex<HashSet<String>>>);

/// Held from before a sandbox's row names this node until its task has made its last write.
#[derive(Debug)]
pub(crate) struct Ticket(Arc<Mutex<HashSet<String>>>, String);

impl Tickets {
    pub fn take(&self, id: &str) -> Option<Ticket> {
        let is_free = self.0.lock().insert(id.into());
        is_free.then(|| Ticket(self.0.clone(), id.into()))
    }

    pub fn all(&self) -> HashSet<String> {
        self.0.lock().clone()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Engine {
    pub(super) async fn take_over(self: &Arc<Self>) -> Result<()> {
        self.node().members.refresh().await?;
        self.node().members.inherit().await?;
        // Also those of a write that was made although it seemed to fail.
        for id in self.store.own_sandbox_ids().await?.difference(&self.tickets.all()) {
            self.take_up(id).await?;
        }
        Ok(())
    }

    /// Asks for the sandboxes whose latest disks this node found when it came back. Their new owners
    /// have them paused, and can't reach those disks.
    pub(super) async fn take_back(self: &Arc<Self>) -> Result<()> {
        let (node, mut result) = (self.node(), Ok(()));
        for id in self.stopped_slots.ids() {
            let record = self.store.sandbox(&id).await?;
            if self.stopped_slots.is_needed_by(&id, record.as_ref())
                && let Some(owner) = record.and_then(|record| node.members.node(&record.node))
                && owner.name != self.store.node()
            {
                let request = Request::put(format!("/peer/v1/sandboxes/{id}/node"));
                let request = request.body(self.store.node().to_owned().into())?;
                result =
                    result.and(node.peers.ask(&owner.address, request, TIMEOUT).await.map(drop));
            }
        }
        result
    }

    /// The other side of [`Self::take_back`].
    pub async fn give_back(&self, id: &str, node: &str) -> Result<(), Error> {
        let sandbox = self.find(id).filter(|sandbox| sandbox.record().is_unsaved());
        match sandbox.zip(self.node().members.node(node)) {
            Some((sandbox, node)) => self.move_to(&sandbox, &node).await,
            None => Ok(()),
        }
    }

    /// The sandbox, if its row names this node. It gets a task if it has none.
    pub async fn take_up(self: &Arc<Self>, id: &str) -> Result<Option<Arc<Sandbox>>, Error> {
        let late = Instant::now() + TIMEOUT;
        let ticket = loop {
            if let Some(sandbox) = self.find(id) {
                return Ok(Some(sandbox));
            } else if let Some(ticket) = self.tickets.take(id) {
                break ticket;
            } else if Instant::now() > late {
                return Err(Error::Busy(format!("sandbox {id} is just ending or moving")));
            }
            sleep(Duration::from_millis(5)).await;
        };
        let record = self.store.settled_sandbox(id).await?;
        let Some(record) = record.filter(|it| it.node == self.store.node() && it.ended.is_none())
        else {
            return Ok(None);
        };
        let cause = record.paused.as_ref().map(|paused| paused.cause);
        let reservation = (cause == Some(Cause::Idle))
            .then(|| self.admission.count(&record.team, record.memory_mib));
        let sandbox = supervise(self, ticket, record, None, reservation);
        if cause.is_none() {
            sandbox.settled().await;
        }
        Ok(self.find(id))
    }
}
