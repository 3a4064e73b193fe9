//! Moves sandboxes to other nodes, and empties a node that is being drained.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hyper::Request;
use sandboxd_common::{Error, Membership, Result};
use sandboxd_sandbox::Sandbox;
use sandboxd_store::NodeRecord;

use super::Node;

const HINT_TIMEOUT: Duration = Duration::from_secs(5);
/// A sandbox that no node has room for passes from one to the next no faster than this.
const MOVE_DELAY: Duration = Duration::from_millis(1500);
const MAX_REASONS: usize = 5;

impl Node {
    /// A sandbox that runs is paused, and the other node resumes it.
    pub async fn move_to(&self, sandbox: &Sandbox, node: &NodeRecord) -> Result<()> {
        sandbox.move_to(node.name.clone()).await?;
        // Without this hint, that node finds the row a little later.
        let path = format!("/peer/v1/sandboxes/{}", sandbox.record().id);
        if let Ok(hint) = Request::post(path).body(().into()) {
            let _ = self.peers().ask(&node.address, hint, HINT_TIMEOUT).await;
        }
        Ok(())
    }

    async fn move_away(&self, sandbox: &Sandbox) -> Result<()> {
        self.move_to(sandbox, &self.other_node(&sandbox.record()).await?).await
    }

    /// Passes on the sandboxes that have arrived here and found no room. It never returns.
    pub(super) async fn keep_moving_on_request(self: Arc<Self>) {
        loop {
            for id in self.members().next_move_requests().await {
                let node = self.clone();
                self.parts.tasks.spawn_until_stopped(async move {
                    tokio::time::sleep(MOVE_DELAY).await;
                    let sandbox = node.parts.sandboxes.find(&id);
                    if let Some(sandbox) = sandbox.filter(|it| it.record().paused.is_some()) {
                        let _ = node.move_away(&sandbox).await;
                    }
                });
            }
        }
    }

    pub(super) async fn drain(self: &Arc<Self>) -> anyhow::Result<()> {
        let left = match self.members().is_draining() {
            true => Some(self.drain_once().await?),
            false => None,
        };
        if std::mem::replace(&mut *self.left_to_drain.lock(), left.clone()) != left {
            self.report_changed.notify_one();
        }
        Ok(())
    }

    /// Tries to move every sandbox, and returns what is left to do, in words for the operator.
    async fn drain_once(self: &Arc<Self>) -> anyhow::Result<Vec<String>> {
        let (parts, store) = (&self.parts, &self.parts.store);
        // Those that have tasks go first, since they may be running.
        let (active, mut resting) = (parts.sandboxes.owned_ids(), store.own_sandbox_ids().await?);
        resting.retain(|id| !active.contains(id));
        let moves = stream::iter(active.into_iter().chain(resting)).map(|id| {
            let node = self.clone();
            async move {
                // The operator may have called it off meanwhile.
                if !node.members().is_draining() {
                    return None;
                }
                let moved = async {
                    match node.parts.scheduler.find(&id).await? {
                        Some(sandbox) => node.move_away(&sandbox).await,
                        None => Ok(()),
                    }
                };
                match moved.await {
                    Ok(()) | Err(Error::NotFound(_)) => None,
                    Err(error) => Some(format!("sandbox {id} can't move: {error}")),
                }
            }
        });
        let moves = moves.buffer_unordered(parts.admission.limits.concurrent_starts.get());
        let reasons: BTreeSet<_> = moves.filter_map(async |reason| reason).collect().await;
        // A build's template is due for upload once the build has ended, so builds are counted
        // first.
        let sandboxes = store.own_sandbox_ids().await?.union(&parts.sandboxes.owned_ids()).count();
        let builds = (parts.builds.0)();
        let uploads = parts.replicator.due_for_upload().await?.len();
        let counts = [
            (sandboxes, "sandboxes are still here"),
            (builds, "builds are under way"),
            (uploads, "snapshots or templates have not reached the bucket"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let counts = counts.map(|(count, what)| format!("{count} {what}"));
        Ok(counts.chain(reasons.into_iter().take(MAX_REASONS)).collect())
    }
}
