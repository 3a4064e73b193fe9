//! Gives freed memory back to the host.
//!
//! glibc keeps what each thread has freed, so the daemon would stay as large as its busiest moment.
#![expect(unsafe_code, reason = "only the C library can trim its heap")]

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        // SAFETY: it takes the allocator's own locks, and drops only pages that are free.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}
