//! Quiesces the guest for a snapshot: syncs its files, freezes its commands and makes its disk
//! write through. The last two are undone afterwards. [`guest_protocol::Settle`] gives the reasons.
//!
//! Only the daemon thaws the commands. A timer could fire in a clone before its reseed, since a
//! hypervisor may advance the clock by the snapshot's age.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::process::freeze_commands;
use crate::write_cache::WriteCache;

/// How long to wait for a sync. Data that is still unwritten is saved with the snapshot's memory.
const SYNC_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Quiescer {
    disk: Arc<Mutex<Disk>>,
    /// True from the start of [`Self::quiesce`] until [`Self::release`].
    is_quiescing: AtomicBool,
}

struct Disk {
    /// A file of one block that is written to force a flush. It is on the disk, outside the root.
    barrier: File,
    cache: WriteCache,
    /// Whether the cache is off only for a snapshot.
    must_restore_cache: bool,
}

impl Quiescer {
    pub fn new(barrier: File) -> io::Result<Self> {
        let disk = Disk { barrier, cache: WriteCache::of_disk()?, must_restore_cache: false };
        // Its block is allocated now, so that a full disk can still be saved.
        disk.write_barrier()?;
        Ok(Self { disk: Arc::new(disk.into()), is_quiescing: false.into() })
    }

    /// With `whole`, waits for the sync however long it takes.
    pub async fn quiesce(&self, whole: bool) -> io::Result<()> {
        let timeout = if whole { Duration::MAX } else { SYNC_TIMEOUT };
        self.is_quiescing.store(true, Ordering::Relaxed);
        let _ = tokio::time::timeout(timeout, spawn_blocking(rustix::fs::sync)).await;
        if !self.is_quiescing() {
            return Err(io::Error::other("the daemon has given up on this snapshot"));
        }
        freeze_commands(true)?;
        let mut disk = self.disk.clone().lock_owned().await;
        let write_through = move || {
            disk.must_restore_cache |= disk.cache.set(false)?;
            // The flush that follows this write covers all earlier ones.
            disk.write_barrier()
        };
        spawn_blocking(write_through).await?
    }

    pub fn is_quiescing(&self) -> bool {
        self.is_quiescing.load(Ordering::Relaxed)
    }

    pub async fn release(&self) {
        if self.is_quiescing.swap(false, Ordering::Relaxed) {
            // This fails only if root in the guest has removed the cgroup.
            let _ = freeze_commands(false);
        }
        let mut disk = self.disk.lock().await;
        // After a failure, writes are merely slower.
        disk.must_restore_cache = disk.must_restore_cache && disk.cache.set(true).is_err();
    }
}

impl Disk {
    fn write_barrier(&self) -> io::Result<()> {
        self.barrier.write_all_at(&[1; 4096], 0)?;
        self.barrier.sync_data()
    }
}
