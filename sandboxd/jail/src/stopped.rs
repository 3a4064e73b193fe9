//! A slot whose VMM is gone, and whose disk is still wanted.

use std::path::PathBuf;

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;

use crate::pool::Job;
use crate::slot::{Lease, Place};

/// Its files stay until it is discarded. If it is only dropped, the next daemon finds them.
#[derive(Debug)]
pub struct StoppedSlot {
    pub(crate) place: Place,
    pub(crate) lease: Lease,
    pub(crate) cleaner: UnboundedSender<Job>,
}

impl StoppedSlot {
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// What the VMM saw of it. It returns once no process is left that could write there.
    pub async fn folder(&self) -> Result<PathBuf> {
        self.place.cgroup.destroy().await?;
        Ok(self.place.vm_folder())
    }

    pub fn discard(self) {
        // Once the pool has closed, the next start removes it.
        let _ = self.cleaner.send(Job::Remove(self.place));
    }
}
