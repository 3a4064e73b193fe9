//! Forks: new sandboxes from one snapshot, which has no name and goes with the last of them.

use std::future::ready;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use sandboxd_store::{Keep, Lifecycle, SandboxRecord};
use tokio::sync::{OnceCell, oneshot};

use crate::seed::{Seed, Way};
use crate::{Create, Engine, Error, Sandbox};

const MAX_FORKS: u32 = 100;

type Children = Vec<Result<Arc<SandboxRecord>, Error>>;

impl Engine {
    /// Each child starts or fails by itself. It has its parent's settings, and tokens of its own.
    /// With a `pin`, they start on the node of that name. If the caller gives up, none is left.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Sandbox,
        count: u32,
        timeout_seconds: u32,
        pin: Option<&str>,
    ) -> Result<Children, Error> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count must be from 1 to {MAX_FORKS}")));
        }
        self.deadline(timeout_seconds)?;
        self.admission.check_disk()?;
        let saved = parent.checkpoint(Keep::Memory).await?;
        let (way, parent) = (if count == 1 { Way::Private } else { Way::Shared }, parent.record());
        let mut nodes = Vec::new();
        if self.node.is_some() {
            nodes = self.nodes_for_children(&saved, pin).await?;
        }
        let request = Create {
            team: parent.team.clone(),
            template: parent.template_id.clone(),
            lifecycle: Lifecycle { timeout_seconds, ..parent.lifecycle },
            cpus: None,
            memory_mib: None,
            metadata: parent.metadata.clone(),
            env: parent.env.clone(),
            secure: parent.access_token.is_some(),
            public: parent.traffic_token.is_none(),
            network: parent.network.clone(),
            idempotency: None,
            parent: Some(parent.id.clone()),
        };
        let (engine, (reply, forked)) = (self.clone(), oneshot::channel::<Children>());
        // In a task, since only that outlives a caller that hangs up.
        self.tasks.spawn(async move {
            let offered = OnceCell::new();
            let wanted = stream::iter(0..count).take_while(|_| ready(!reply.is_closed()));
            let children = wanted.map(|_| async {
                if engine.node.is_some() {
                    return engine
                        .place_child(&nodes, (&saved, way), &offered, request.clone())
                        .await;
                }
                let seed = Seed::Snapshot(saved.clone(), way);
                Ok(engine.create_from(seed, request.clone()).await?.record())
            });
            // They join the queue a few at a time, so that they neither fill it nor time out in it.
            let children = children.buffered(engine.settings.limits.concurrent_starts.get());
            let children = children.collect().await;
            for child in reply.send(children).err().into_iter().flatten().flatten() {
                if let Err(error) = engine.kill_child(&child).await {
                    tracing::warn!(id = child.id, "killing a fork that nobody waits for: {error}");
                }
            }
        });
        forked.await.map_err(|_| Error::panicked())
    }
}
