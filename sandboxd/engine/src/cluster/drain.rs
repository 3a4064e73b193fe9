//! Moves sandboxes to other nodes, and empties a node that drains.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use hyper::Request;
use sandboxd_store::NodeRecord;

use crate::{Engine, Error, Sandbox};

const HINT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REASONS: usize = 5;

impl Engine {
    /// One that runs is paused, and that node resumes it.
    pub async fn move_to(&self, sandbox: &Sandbox, node: &NodeRecord) -> Result<(), Error> {
        sandbox.move_to(node.name.clone()).await?;
        // Without this hint, it finds the row a little later.
        if let Ok(hint) =
            Request::post(format!("/peer/v1/sandboxes/{}", sandbox.record().id)).body(().into())
        {
            let _ = self.node().peers.ask(&node.address, hint, HINT_TIMEOUT).await;
        }
        Ok(())
    }

    pub(crate) async fn move_away(&self, sandbox: &Sandbox) -> Result<(), Error> {
        self.move_to(sandbox, &self.other_node(&sandbox.record()).await?).await
    }

    pub(super) async fn drain(self: &Arc<Self>) -> Result<()> {
        let node = self.node();
        let left = match node.members.is_draining() {
            true => Some(self.drain_once().await?),
            false => None,
        };
        if std::mem::replace(&mut *node.left_to_drain.lock(), left.clone()) != left {
            node.report_changed.notify_one();
        }
        Ok(())
    }

    /// Returns what is left to do.
    async fn drain_once(self: &Arc<Self>) -> Result<Vec<String>> {
        let moves = stream::iter(self.all()).map(|sandbox| {
            let engine = self.clone();
            async move {
                let is_asked_for = engine.node().members.is_draining();
                let error =
                    if is_asked_for { engine.move_away(&sandbox).await.err()? } else { None? };
                let stays = !matches!(error, Error::NotFound(_));
                stays.then(|| format!("sandbox {} can't move: {error}", sandbox.record().id))
            }
        });
        let moves = moves.buffer_unordered(self.settings.limits.concurrent_starts.get());
        let reasons: BTreeSet<_> = moves.filter_map(async |reason| reason).collect().await;
        let sandboxes = self.store.own_sandbox_ids().await?.union(&self.tickets.all()).count();
        let counts = [
            (sandboxes, "sandboxes are still here"),
            (self.builds.count(), "builds are under way"),
            (self.undurable().await?.len(), "snapshots or templates have not reached the bucket"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let counts = counts.map(|(count, what)| format!("{count} {what}"));
        Ok(counts.chain(reasons.into_iter().take(MAX_REASONS)).collect())
    }
}
