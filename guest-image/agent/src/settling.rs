//! Readies the guest for a snapshot, and puts it back afterwards. `guest_protocol::Settle` says
//! why.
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
/// What hasn't been written by then is in the snapshot's memory.
const SYNC_PATIENCE: Duration = Duration::from_secs(5);

pub struct Settling {
    cache: Arc<Mutex<Cache>>,
    /// From the start of a settling to its release.
    is_settling: AtomicBool,
}

struct Cache {
    /// A file of one block, beside the root and not in it.
    barrier: File,
    writes_through: bool,
}

impl Settling {
    pub fn new(barrier: File) -> io::Result<Self> {
        let cache = Cache { barrier, writes_through: false };
        // Its block is allocated now, so that a full disk can still be saved.
        cache.write_barrier()?;
        Ok(Self { cache: Arc::new(cache.into()), is_settling: false.into() })
    }

    pub async fn settle(&self, whole: bool) -> io::Result<()> {
        let patience = if whole { Duration::MAX } else { SYNC_PATIENCE };
        self.is_settling.store(true, Ordering::Relaxed);
        let _ = tokio::time::timeout(patience, spawn_blocking(rustix::fs::sync)).await;
        if !self.is_settling.load(Ordering::Relaxed) {
            return Err(io::Error::other("the daemon has given up on this snapshot"));
        }
        freeze_commands(true)?;
        let mut cache = self.cache.clone().lock_owned().await;
        let settle = move || {
            cache.writes_through = true;
            fs::write(CACHE_TYPE, "write through")?;
            // The flush that follows this write covers all earlier ones.
            cache.write_barrier()
        };
        spawn_blocking(settle).await?
    }

    pub async fn release(&self) {
        if self.is_settling.swap(false, Ordering::Relaxed) {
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
