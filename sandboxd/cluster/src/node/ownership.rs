//! Keeps one task for each sandbox whose row names this node and that can't rest, whether it came
//! by a move or from a node that is down.

use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use sandboxd_common::{Error, Membership, Result};
use sandboxd_sandbox::{Resources, Sandbox};
use sandboxd_store::SandboxRecord;
use tokio::time::{Instant, sleep};

use super::Node;

const TIMEOUT: Duration = Duration::from_secs(3);
/// A sandbox may be handed over with no word to this node.
const LONGEST_INDEX_REST: Duration = Duration::from_secs(600);

impl Node {
    /// Takes the sandboxes of the nodes that are down.
    pub(super) async fn take_over(&self) -> anyhow::Result<()> {
        self.members().refresh().await?;
        self.members().inherit().await?;
        // This also finds the rows of writes that were made although they seemed to fail.
        let rows = self.parts.store.active_sandbox_ids().await?;
        for id in rows.difference(&self.parts.sandboxes.owned_ids()) {
            self.take_up(id).await?;
        }
        Ok(())
    }

    /// Catches up with the paused sandboxes that have passed to this node, and with those that
    /// nodes of an earlier release have created.
    pub(super) async fn index(&self) -> anyhow::Result<()> {
        let (sandboxes, store) = (&self.parts.sandboxes, &self.parts.store);
        let has_older_node = self.members().nodes().has_older_node;
        if has_older_node && self.members().is_leader() {
            store.index_labels().await?;
        }
        // The rest reads all of this node's paused sandboxes, so it waits for a change.
        let state = (sandboxes.changes() + self.members().inherited(), sandboxes.counts().0);
        let is_done = |(last, at): (_, Instant)| last == state && at.elapsed() < LONGEST_INDEX_REST;
        if !has_older_node && self.indexed.lock().is_some_and(is_done) {
            return Ok(());
        }
        if sandboxes.counts().1 != sandboxes.recount().await.1 {
            self.report_changed.notify_one();
        }
        if store.index_deadlines().await? {
            sandboxes.deadlines_changed.notify_one();
        }
        *self.indexed.lock() = Some((state, Instant::now()));
        Ok(())
    }

    /// Returns the sandbox if its row names this node, and gives it a task if it has none.
    pub async fn take_up(&self, id: &str) -> Result<Option<Arc<Sandbox>>> {
        let (sandboxes, store) = (&self.parts.sandboxes, &self.parts.store);
        let late = Instant::now() + TIMEOUT;
        let ownership = loop {
            if let Some(sandbox) = sandboxes.find(id) {
                return Ok(Some(sandbox));
            } else if let Some(ownership) = sandboxes.take_ownership(id) {
                break ownership;
            } else if Instant::now() > late {
                return Err(Error::Busy(format!("sandbox {id} is just ending or moving")));
            }
            sleep(Duration::from_millis(5)).await;
        };
        let record = store.sandbox_after_writes(id).await?;
        let Some(record) = record.filter(|it| it.node == store.node() && it.ended.is_none()) else {
            return Ok(None);
        };
        self.discard_outdated_disk(id, Some(&record));
        let resources =
            Resources { stopped: self.stranded_disks.lock().remove(id), ..Resources::default() };
        let was_running = record.paused.is_none();
        let sandbox = self.parts.scheduler.adopt(ownership, record, resources);
        if was_running {
            // Its task first records that its VM is lost.
            sandbox.flush().await;
        }
        Ok(sandboxes.find(id))
    }

    /// Asks for the sandboxes whose latest disks this node found when it came back. Their new
    /// owners have them paused, and can't reach those disks.
    pub(super) async fn take_back(&self) -> anyhow::Result<()> {
        let (store, mut result) = (&self.parts.store, Ok(()));
        let ids: Vec<_> = self.stranded_disks.lock().keys().cloned().collect();
        for id in ids {
            let record = store.sandbox(&id).await?;
            self.discard_outdated_disk(&id, record.as_ref());
            let is_needed = self.stranded_disks.lock().contains_key(&id);
            if let Some(owner) = record.and_then(|record| self.members().node(&record.node))
                && is_needed
                && owner.name != store.node()
            {
                let request = Request::put(format!("/peer/v1/sandboxes/{id}/node"));
                let request = request.body(store.node().to_owned().into())?;
                let answer = self.peers().ask(&owner.address, request, TIMEOUT).await;
                result = result.and(answer.map(drop));
            }
        }
        result
    }

    /// Answers another node's [`Self::take_back`].
    pub async fn give_back(&self, id: &str, node: &str) -> Result<()> {
        let sandbox = self.parts.sandboxes.find(id).filter(|it| it.record().is_unsaved());
        match sandbox.zip(self.members().node(node)) {
            Some((sandbox, node)) => self.move_to(&sandbox, &node).await,
            None => Ok(()),
        }
    }

    fn discard_outdated_disk(&self, id: &str, record: Option<&SandboxRecord>) {
        let mut disks = self.stranded_disks.lock();
        let is_needed = disks.get(id).zip(record).is_some_and(|(disk, it)| disk.is_needed_by(it));
        if !is_needed && let Some(disk) = disks.remove(id) {
            disk.discard();
        }
    }
}
