//! Copies a single node's database while it is in use, and readies the copy for another machine.

use std::path::Path;

use anyhow::Context;

use crate::error::Result;
use crate::sql::sql;
use crate::{Cause, Keep, PausedTimeout, SandboxRecord, Store};

impl Store {
    /// Writes the database as it is at one moment to the new file `path`. No writer waits for this.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        let path = path.to_str().context("the path of the copy is not UTF-8")?;
        self.readers.run(sql!("VACUUM INTO $1", path)).await.map(drop)
    }

    /// For a copy: forgets the files that its backup lacks, which are the build cache and these volumes.
    pub async fn leave_out(&self, volumes: &[String]) -> Result<()> {
        let volumes = volumes.iter().map(|id| sql!("DELETE FROM volumes WHERE id = $1", id));
        let statements = volumes.chain([sql!("DELETE FROM build_cache")]).collect();
        self.durable.transact(statements).await.map(drop)
    }

    /// For a restored copy, which has no slots. A sandbox that was active is paused in its own last
    /// snapshot, or ended if it has none. Returns how many there were.
    pub async fn settle_active_sandboxes(&self) -> Result<usize> {
        const WHY: &str = "it was running when the backup was taken";
        let records = self.active_sandboxes().await?;
        for mut record in records.iter().cloned() {
            if !record.has_own_snapshot() {
                self.end_sandbox(&record, WHY).await?;
                continue;
            }
            match record.paused.clone().filter(|_| !record.needs_slot()) {
                // Traffic must not resume a sandbox that has lost anything.
                None => record.pause_for_restore(Cause::Crash, Keep::Memory, Some(WHY.into())),
                Some(hidden) => record.pause_for_restore(Cause::Owner, hidden.keep, hidden.fault),
            }
            self.update_sandbox(&record).await?;
        }
        Ok(records.len())
    }
}

impl SandboxRecord {
    /// Its timeout is off, since that has probably passed.
    pub(crate) fn pause_for_restore(&mut self, cause: Cause, keep: Keep, fault: Option<String>) {
        self.mark_paused(cause, keep, fault);
        self.paused.iter_mut().for_each(|paused| paused.timeout = PausedTimeout::Off);
    }
}
