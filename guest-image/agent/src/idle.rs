//! Helps the host to take back an idle guest's memory: says when the guest must run again, and
//! clears the pages that it no longer uses.

use std::fs;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use guest_protocol::{Meminfo, NextTimer, Timer, Trim, Trimmed};

/// The agent lets other threads run for this long, up to so many times, until none wants to.
const QUIET_DELAY: Duration = Duration::from_millis(3);
const QUIET_ATTEMPTS: usize = 10;
/// Clearing less than this is not worth the time.
const LEAST_BYTES: u64 = 8 << 20;
/// Clearing leaves this much free, so that the kernel needn't reclaim anything for it.
const SPARE_BYTES: u64 = 24 << 20;

/// Blocks for a few milliseconds. The timers are listed before and after a moment at which nothing
/// runs, so a thread that wakes meanwhile has its old timer in one list or its new one in the
/// other.
pub fn next_timer() -> io::Result<NextTimer> {
    let (began, mut timers) = (Instant::now(), Timer::list()?);
    let is_quiet = (0..QUIET_ATTEMPTS).any(|_| {
        std::thread::sleep(QUIET_DELAY);
        // The one that runs is this.
        let stat = fs::read_to_string("/proc/stat");
        stat.is_ok_and(|stat| stat.contains("\nprocs_running 1\nprocs_blocked 0\n"))
    });
    timers.extend(Timer::list()?);
    let left = timers.iter().filter(|timer| timer.is_awaited()).map(|timer| timer.left).min();
    let next = left.map(|left| left.saturating_sub(began.elapsed()));
    let next = if is_quiet { next } else { Some(Duration::ZERO) };
    Ok(NextTimer { millis: next.map(|left| left.as_millis().try_into().unwrap_or(u64::MAX)) })
}

/// Clears the pages that the guest has written and then freed. The host can tell a page of zeros,
/// and neither keeps nor saves it.
#[derive(Debug)]
pub struct Trimmer {
    /// What was free when the template was saved. The host shares the pages that were in use then.
    free_in_template: AtomicU64,
}

impl Trimmer {
    pub fn new() -> io::Result<Self> {
        Ok(Self { free_in_template: free_bytes()?.into() })
    }

    pub fn note_template(&self) -> io::Result<()> {
        free_bytes().map(|free| self.free_in_template.store(free, Relaxed))
    }

    /// Blocks while it writes. The kernel hands out first the pages that were freed last, so this
    /// takes as many as the host has beyond those in use, and frees them again.
    pub fn trim(&self, Trim { host_bytes, drops_cache }: Trim) -> io::Result<Trimmed> {
        if drops_cache {
            fs::write("/proc/sys/vm/drop_caches", "1")?;
        }
        let free = free_bytes()?;
        let in_use = self.free_in_template.load(Relaxed).saturating_sub(free);
        let bytes = host_bytes.saturating_sub(in_use).min(free.saturating_sub(SPARE_BYTES));
        if bytes < LEAST_BYTES {
            return Ok(Trimmed { bytes: 0 });
        }
        let mut pages = vec![0_u8; bytes.try_into().map_err(io::Error::other)?];
        for page in pages.chunks_mut(4096) {
            std::hint::black_box(page)[0] = std::hint::black_box(0);
        }
        std::hint::black_box(&pages);
        Ok(Trimmed { bytes })
    }
}

fn free_bytes() -> io::Result<u64> {
    Meminfo::read()?.bytes("MemFree")
}
