//! Gives freed memory back to the host.
//!
//! glibc keeps what each thread has freed, so the daemon would stay as large as its busiest moment.
#![expect(unsafe_code, reason = "only the C library can trim its heap")]

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(30);
/// Above the buffer of an HTTP stream, which would otherwise be mapped anew for each read.
const LARGE_BYTES: i32 = 512 << 10;

/// Trimming misses the top of a thread's heap, which shrinks only past a threshold. Unless that is
/// set, glibc raises it to twice the largest block that was ever freed.
pub fn limit_slack() {
    for threshold in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it only sets a number, under the allocator's lock.
        unsafe { libc::mallopt(threshold, LARGE_BYTES) };
    }
}

pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        // SAFETY: it takes the allocator's own locks, and drops only pages that are free.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}
