//! Reads a paused sandbox's files without resuming it.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_artifacts::Need;
use sandboxd_common::Result;
use sandboxd_store::Keep;
use tokio::time::{Instant, sleep_until};

use super::{DiskReader, Task};
use crate::handle::DiskCopy;

/// How long the VM waits for a further request.
const LINGER: Duration = Duration::from_secs(5);

pub struct Reader {
    disk: DiskReader,
    copy: Arc<DiskCopy>,
    kept_until: Instant,
}

impl Reader {
    /// Resolves once nobody needs it, or its VM is lost. It may be cancelled at any time.
    pub async fn finished(&mut self) {
        loop {
            tokio::select! {
                () = self.disk.lost() => return,
                () = sleep_until(self.kept_until) => {}
            }
            if Arc::strong_count(&self.copy) == 1 {
                return;
            }
            self.kept_until = Instant::now() + LINGER;
        }
    }
}

impl Task {
    pub(super) async fn disk_copy(&mut self) -> Result<Option<Arc<DiskCopy>>> {
        if self.vm.is_some() {
            return Ok(None);
        }
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => Box::new(self.start_reader().await?),
        };
        reader.kept_until = Instant::now() + LINGER;
        Ok(Some(self.reader.insert(reader).copy.clone()))
    }

    async fn start_reader(&mut self) -> Result<Reader> {
        let snapshot = self.own_snapshot(Need::to_start(Keep::Disk)).await?;
        let (services, record) = (self.services.clone(), self.draft());
        let disk = self.kills.unless_killed(DiskReader::boot(&services, snapshot, record)).await?;
        let copy = DiskCopy { guest: disk.guest.clone() }.into();
        Ok(Reader { disk, copy, kept_until: Instant::now() })
    }
}
