//! Reads sandboxes' histories, and opens their checkpoints.

use sandboxd_api::{History, Step};
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result};
use sandboxd_sandbox::{Sandbox, history_bytes};
use sandboxd_store::{Checkpoint, Keep, StepRecord};

use crate::Scheduler;

impl Scheduler {
    /// The first release would neither keep a history nor delete it.
    pub fn check_history(&self) -> Result<()> {
        match self.services.store.is_encrypting() {
            true => Ok(()),
            false => Err(Error::Conflict(
                "a history needs every node of the cluster to be upgraded".into(),
            )),
        }
    }

    /// It has each step that had ended when this was called.
    pub async fn history(&self, sandbox: &Sandbox) -> Result<History> {
        sandbox.flush().await;
        let record = sandbox.record();
        let stored = self.services.store.steps(&record.id).await?;
        let (size_bytes, mut in_effect) =
            (history_bytes(&stored), stored.last().map(|it| it.number));
        let mut steps = Vec::new();
        for StepRecord { number, checkpoint, details } in stored.into_iter().rev() {
            // The steps between may have been forgotten.
            let undone = in_effect.is_none_or(|next| next < number);
            if !undone {
                in_effect = details.parent;
            }
            steps.push(Step {
                number,
                kind: details.kind,
                description: details.description,
                exit_code: details.exit_code,
                at: details.at,
                parent: details.parent,
                undone,
                has_checkpoint: checkpoint.is_some(),
                memory: checkpoint.is_some() && details.keep == Keep::Memory,
                error: details.error,
            });
        }
        steps.reverse();
        Ok(History { enabled: record.spec.history, steps, size_bytes })
    }

    /// Also returns how much of it a start can take, which is at most `keep`.
    pub(crate) async fn open_step(
        &self,
        sandbox: &Sandbox,
        number: u32,
        keep: Keep,
    ) -> Result<(OpenSnapshot, Keep)> {
        sandbox.flush().await;
        let record = sandbox.record();
        let (Checkpoint { snapshot_id, build_id }, kept) =
            self.checkpoint_of(sandbox, number).await?;
        let (replication, keep) =
            (&self.services.artifacts.replication, if kept == Keep::Disk { kept } else { keep });
        match replication
            .open_snapshot(&record.team, &snapshot_id, &build_id, Need::to_start(keep))
            .await
        {
            Ok(snapshot) => Ok((snapshot, keep)),
            // It may have been thinned out just now.
            Err(error) => self.checkpoint_of(sandbox, number).await.and(Err(error)),
        }
    }

    async fn checkpoint_of(&self, sandbox: &Sandbox, number: u32) -> Result<(Checkpoint, Keep)> {
        let record = sandbox.record();
        let id = &record.id;
        if !record.spec.history {
            return Err(Error::Conflict(format!(
                "sandbox {id} keeps no history, so it has no steps"
            )));
        }
        let Some(StepRecord { checkpoint, details, .. }) =
            self.services.store.step(id, number).await?
        else {
            return Err(Error::Invalid(format!(
                "the history of sandbox {id} has no step {number}"
            )));
        };
        let checkpoint = checkpoint.ok_or_else(|| {
            let thinned = "it was thinned out (limits.history_checkpoints and limits.history_mib)";
            let why = details.error.filter(|_| details.keep == Keep::Memory);
            let why = why.as_deref().unwrap_or(thinned);
            Error::Conflict(format!("step {number} of sandbox {id} has no checkpoint: {why}"))
        })?;
        Ok((checkpoint, details.keep))
    }
}
