//! The calls to a VM's agent that help the host to take memory back. The agent of the first release
//! has neither, and a guest may answer anything, which changes only when it gets to run.

use std::time::Duration;

use anyhow::{Context, Result};
use guest_protocol::{CONTROL_PORT, Trim};
use sandboxd_jail::inside;
use sandboxd_net::TrafficWatch;
use sandboxd_snapshot::MemoryUse;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::control::Control;
use crate::link::Link;

/// A guest that takes longer is not idle.
const TIMER_TIMEOUT: Duration = Duration::from_secs(3);
const TRIM_TIMEOUT: Duration = Duration::from_secs(10);
/// A guest that has less of its own is not asked to trim it.
const LEAST_TRIM_BYTES: u64 = 32 << 20;

impl Link {
    /// Asks how soon the guest must run again. `traffic` is told to ignore this call's packets.
    pub async fn next_timer(&self, traffic: &mut TrafficWatch) -> Result<Option<Duration>> {
        let ask = async {
            let stream = self.connect(CONTROL_PORT).await?;
            traffic.ignored_port = Some(stream.local_port()?);
            Control::over(stream).await?.next_timer().await
        };
        let next = timeout(TIMER_TIMEOUT, ask).await.context("its agent did not answer")??;
        Ok(next.millis.map(Duration::from_millis))
    }

    /// Has the guest of the VMM `pid` fill the pages that it has freed with zeros. Returns whether
    /// there were any.
    pub async fn trim(&self, pid: u32, drops_cache: bool) -> Result<bool> {
        let used = spawn_blocking(move || MemoryUse::of(pid, inside::TEMPLATE)).await??;
        self.ask_to_trim(Trim { host_bytes: used.guest_private_bytes, drops_cache }).await
    }

    /// Also covers the freed pages that it maps from earlier snapshots, which take no memory.
    pub async fn trim_for_snapshot(&self, pid: u32) -> Result<bool> {
        let used = spawn_blocking(move || MemoryUse::of(pid, inside::TEMPLATE)).await??;
        let host_bytes = used.guest_private_bytes + used.guest_stored_bytes;
        self.ask_to_trim(Trim { host_bytes, drops_cache: false }).await
    }

    async fn ask_to_trim(&self, trim: Trim) -> Result<bool> {
        if trim.host_bytes < LEAST_TRIM_BYTES {
            return Ok(false);
        }
        let ask = async { Control::connect(self).await?.trim(trim).await };
        Ok(timeout(TRIM_TIMEOUT, ask).await.context("its agent did not answer")??.bytes > 0)
    }
}
