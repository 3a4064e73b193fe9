//! Forks: new sandboxes from one snapshot, which has no name and goes with the last of them.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use sandboxd_store::{Keep, Lifecycle};

use crate::seed::{Seed, Way};
use crate::{Create, Engine, Error, Sandbox};

const MAX_FORKS: u32 = 100;

impl Engine {
    /// Each child starts or fails by itself. It has its parent's settings, and tokens of its own.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Sandbox,
        count: u32,
        timeout_seconds: u32,
    ) -> Result<Vec<Result<Arc<Sandbox>, Error>>, Error> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count must be from 1 to {MAX_FORKS}")));
        }
        self.deadline(timeout_seconds)?;
        self.admission.check_disk()?;
        let saved = parent.checkpoint(Keep::Memory).await?;
        let (seed, parent) = (
            Seed::Snapshot(saved, if count == 1 { Way::Private } else { Way::Shared }),
            parent.record(),
        );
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
        let children =
            stream::iter(0..count).map(|_| self.create_from(seed.clone(), request.clone()));
        Ok(children.buffered(self.settings.limits.concurrent_starts.get()).collect().await)
    }
}
