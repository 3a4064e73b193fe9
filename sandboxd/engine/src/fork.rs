//! Forks: new sandboxes from one snapshot, which has no name and goes with the last of them.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use sandboxd_store::{Keep, Lifecycle, SandboxRecord};
use tokio::sync::OnceCell;

use crate::seed::{Seed, Way};
use crate::{Create, Engine, Error, Sandbox};

const MAX_FORKS: u32 = 100;

impl Engine {
    /// Each child starts or fails by itself. It has its parent's settings, and tokens of its own.
    /// With a `pin`, they start on the node of that name.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Sandbox,
        count: u32,
        timeout_seconds: u32,
        pin: Option<&str>,
    ) -> Result<Vec<Result<Arc<SandboxRecord>, Error>>, Error> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count must be from 1 to {MAX_FORKS}")));
        }
        self.deadline(timeout_seconds)?;
        self.admission.check_disk()?;
        let saved = parent.checkpoint(Keep::Memory).await?;
        let (way, parent) = (if count == 1 { Way::Private } else { Way::Shared }, parent.record());
        let (mut nodes, offered) = (Vec::new(), OnceCell::new());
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
        // They join the queue a few at a time, so that they neither fill it nor time out in it.
        let children = stream::iter(0..count).map(|_| async {
            if self.node.is_some() {
                return self.place_child(&nodes, (&saved, way), &offered, request.clone()).await;
            }
            let seed = Seed::Snapshot(saved.clone(), way);
            Ok(self.create_from(seed, request.clone()).await?.record())
        });
        Ok(children.buffered(self.settings.limits.concurrent_starts.get()).collect().await)
    }
}
