//! A slot whose VMM is gone, and whose disk is still wanted.

use std::path::PathBuf;

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;

use crate::job::Job;
use crate::slot::{Lease, SlotResources};

/// A slot whose files stay until [`Self::discard`] is called. If it is merely dropped, the next
/// daemon finds them.
#[derive(Debug)]
pub struct StoppedSlot {
    pub(crate) resources: SlotResources,
    pub(crate) lease: Lease,
    pub(crate) cleaner: UnboundedSender<Job>,
}

impl StoppedSlot {
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Returns the folder that the VMM wrote to, once no process is left that could still write
    /// there.
    pub async fn folder(&self) -> Result<PathBuf> {
        self.resources.cgroup.destroy().await?;
        // The disk may have to wait for room, which the lost memory must not take.
        let _ = tokio::fs::remove_file(self.resources.swap_file()).await;
        Ok(self.resources.vm_folder())
    }

    pub fn discard(self) {
        // If the pool has closed, the daemon removes the slot at its next start.
        let _ = self.cleaner.send(Job::Remove(self.resources));
    }
}
