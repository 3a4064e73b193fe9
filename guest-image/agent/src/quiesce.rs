//! Quiesces the guest for a snapshot: syncs its files, freezes its commands and makes its disk
//! write through. The last two are undone afterwards. [`guest_protocol::Settle`] gives the reasons.
//!
//! Only the daemon thaws the commands. A timer could fire in a clone before its reseed, since a
//! hypervisor may advance the clock by the snapshot's age.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::process::freeze_commands;

const CACHE_TYPE: &str = "/sys/block/vda/cache_type";
/// How long to wait for a sync. Data that is still unwritten is saved with the snapshot's memory.
const SYNC_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Quiescer {
    cache: Arc<Mutex<Cache>>,
    /// True from the start of [`Self::quiesce`] until [`Self::release`].
    is_quiescing: AtomicBool,
}

struct Cache {
    /// A file of one block that is written to force a flush. It is on the disk, outside the root.
    barrier: File,
    writes_through: bool,
}

impl Quiescer {
    pub fn new(barrier: File) -> io::Result<Self> {
        let cache = Cache { barrier, writes_through: false };
        // Its block is allocated now, so that a full disk can still be saved.
        cache.write_barrier()?;
        Ok(Self { cache: Arc::new(cache.into()), is_quiescing: false.into() })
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
        let mut cache = self.cache.clone().lock_owned().await;
        let write_through = move || {
            cache.writes_through = true;
            fs::write(CACHE_TYPE, "write through")?;
            // The flush that follows this write covers all earlier ones.
            cache.write_barrier()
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
        let mut cache = self.cache.clone().lock_owned().await;
        if cache.writes_through {
            // Nobody waits for this: until it is done, writes are merely slower.
            spawn_blocking(move || {
                cache.writes_through = fs::write(CACHE_TYPE, "write back").is_err()
            });
        }
    }
}

impl Cache {
    fn write_barrier(&self) -> io::Result<()> {
        self.barrier.write_all_at(&[1; 4096], 0)?;
        self.barrier.sync_data()
    }
}
