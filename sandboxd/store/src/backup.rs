//! Copies a single node's database while it is in use, and readies the copy for another machine.

use std::path::Path;

use anyhow::Context;

use crate::error::Result;
use crate::sql::sql;
use crate::{Cause, Keep, PausedTimeout, Store};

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
    /// snapshot, or ended if it has none. Its timeout is off, since that has probably passed.
    pub async fn settle_active_sandboxes(&self) -> Result<()> {
        const WHY: &str = "it was running when the backup was taken";
        for mut record in self.active_sandboxes().await? {
            if !record.has_own_snapshot() {
                self.end_sandbox(&record, WHY).await?;
                continue;
            }
            match record.paused.clone().filter(|_| !record.needs_slot()) {
                // Traffic must not resume a sandbox that has lost anything.
                None => record.mark_paused(Cause::Crash, Keep::Memory, Some(WHY.into())),
                Some(hidden) => record.mark_paused(Cause::Owner, hidden.keep, hidden.fault),
            }
            record.paused.iter_mut().for_each(|paused| paused.timeout = PausedTimeout::Off);
            self.update_sandbox(&record).await?;
        }
        Ok(())
    }
}
