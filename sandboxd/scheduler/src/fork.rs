//! Forks: new sandboxes from one snapshot, which has no name and is deleted with the last of them.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Result};
use sandboxd_events::{asker, with_asker};
use sandboxd_sandbox::{RestoreMode, Sandbox, StartSource};
use sandboxd_store::{Keep, SandboxRecord, SandboxSpec};
use tokio::sync::oneshot;

use crate::create::add_variables;
use crate::{Create, Scheduler};

const MAX_FORKS: u32 = 100;
/// Beside its parent.
const MAX_ANCESTORS: usize = 15;

#[derive(Clone, Debug, Default)]
pub struct Fork {
    pub count: u32,
    pub timeout_seconds: u32,
    /// In place of the parent's.
    pub metadata: Option<BTreeMap<String, String>>,
    /// In addition to the parent's.
    pub env: BTreeMap<String, String>,
    /// The step of the parent's history to copy, in place of the parent as it is.
    pub step: Option<u32>,
    pub history: bool,
    /// Whether their timeout kills them, whatever it does to the parent.
    pub is_temporary: bool,
}

type Children = Vec<Result<Arc<SandboxRecord>>>;

/// Where the children of one fork run. A scheduler runs them on its own node.
#[async_trait]
pub trait ForkPlacement: Send + Sync {
    /// Fails if no child could start from this snapshot.
    async fn prepare(&mut self, _snapshot: &OpenSnapshot) -> Result<()> {
        Ok(())
    }

    async fn start_child(
        &self,
        snapshot: &OpenSnapshot,
        mode: RestoreMode,
        request: &Create,
    ) -> Result<Arc<SandboxRecord>>;

    async fn kill_child(&self, child: &SandboxRecord) -> Result<()>;
}

#[async_trait]
impl ForkPlacement for Arc<Scheduler> {
    async fn start_child(
        &self,
        snapshot: &OpenSnapshot,
        mode: RestoreMode,
        request: &Create,
    ) -> Result<Arc<SandboxRecord>> {
        let source = StartSource::Snapshot(snapshot.clone(), mode);
        Ok(self.create_from(source, request.clone()).await?.record())
    }

    async fn kill_child(&self, child: &SandboxRecord) -> Result<()> {
        match self.find(&child.id).await? {
            Some(sandbox) => sandbox.kill().await,
            None => Ok(()),
        }
    }
}

impl Scheduler {
    /// Each child starts or fails by itself. It has its parent's spec, and tokens of its own. If
    /// the caller hangs up, no child is left.
    pub async fn fork(
        &self,
        parent: &Sandbox,
        Fork { count, timeout_seconds, metadata, env, step, history, is_temporary }: Fork,
        mut placement: Box<dyn ForkPlacement>,
    ) -> Result<Children> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::Invalid(format!("count must be from 1 to {MAX_FORKS}")));
        }
        let admission = &self.services.admission;
        admission.deadline(timeout_seconds)?;
        admission.check_disk()?;
        let env = add_variables(self.variables(parent).await?, env)?;
        if history {
            self.check_history()?;
        }
        let snapshot = match step {
            Some(step) => self.open_step(parent, step, Keep::Memory).await?.0,
            None => parent.snapshot(Keep::Memory).await?,
        };
        let parent = parent.record();
        placement.prepare(&snapshot).await?;
        let mode = if count == 1 { RestoreMode::Private } else { RestoreMode::Shared };
        let metadata = metadata.unwrap_or_else(|| parent.spec.metadata.clone());
        let ancestors =
            parent.first_start.iter().flat_map(|it| it.parent.iter().chain(&it.ancestors));
        let request = Create {
            team: parent.team.clone(),
            template: parent.template_id.clone(),
            spec: SandboxSpec {
                timeout_seconds,
                metadata,
                env,
                history,
                auto_pause: parent.spec.auto_pause.filter(|_| !is_temporary),
                ..parent.spec.clone()
            },
            secure: parent.access_token.is_some(),
            public: parent.traffic_token.is_none(),
            parent: Some(parent.id.clone()),
            ancestors: ancestors.take(MAX_ANCESTORS).cloned().collect(),
            ..Create::default()
        };
        let (at_once, (reply, forked)) =
            (admission.limits.concurrent_starts.get(), oneshot::channel::<Children>());
        // In a task, since only that can tidy up after a caller that hangs up.
        self.services.tasks.spawn(with_asker(asker(), async move {
            let wanted = stream::iter(0..count).take_while(|_| ready(!reply.is_closed()));
            let children = wanted.map(|_| placement.start_child(&snapshot, mode, &request));
            // They join the queue a few at a time, so that they neither fill it nor time out in it.
            let children = children.buffered(at_once).collect().await;
            for child in reply.send(children).err().into_iter().flatten().flatten() {
                if let Err(error) = placement.kill_child(&child).await {
                    tracing::warn!(id = child.id, "killing a fork that nobody waits for: {error}");
                }
            }
        }));
        forked.await.map_err(|_| Error::panicked())
    }
}
