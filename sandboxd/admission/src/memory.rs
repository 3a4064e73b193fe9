//! Admits no more guests than the host's memory and the data folder can hold together, and keeps
//! free the disk space that they would need if all of them filled their memory.

use sandboxd_common::{Error, Result};

use crate::Admission;

/// Guests' memory may claim so many quarters of the spare disk space. The rest is for their files.
const DISK_QUARTERS: u64 = 3;

/// What the governor has last measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryState {
    /// The host's memory, or the limit of the daemon's cgroup.
    pub total_bytes: u64,
    pub available_bytes: u64,
    /// What the governor keeps available.
    pub reserve_bytes: u64,
    /// Guests' memory that is on disk now.
    pub swapped_bytes: u64,
}

impl MemoryState {
    fn usable_bytes(self) -> u64 {
        self.total_bytes.saturating_sub(self.reserve_bytes)
    }
}

impl Admission {
    pub fn set_memory(&self, state: MemoryState) {
        *self.memory.lock() = state;
        let promised = self.ledger.lock().memory_mib() << 20;
        let kept = promised.saturating_sub(state.usable_bytes() + state.swapped_bytes);
        self.storage.space.lock().kept =
            if self.limits.memory_overcommit.is_none() { kept } else { 0 };
    }

    pub fn memory(&self) -> MemoryState {
        *self.memory.lock()
    }

    /// What the sizes of all running guests may add up to.
    pub(crate) fn memory_capacity_mib(&self, free_disk_bytes: u64) -> u64 {
        let state = self.memory();
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "the cast saturates"
        )]
        if let Some(factor) = self.limits.memory_overcommit {
            return ((state.total_bytes >> 20) as f64 * factor) as u64;
        }
        let disk = (free_disk_bytes + state.swapped_bytes)
            .saturating_sub(u64::from(self.limits.disk_reserve_mib) << 20);
        (state.usable_bytes() + disk / 4 * DISK_QUARTERS) >> 20
    }

    pub(crate) fn memory_is_promised(&self, capacity_mib: u64) -> Error {
        let why = match self.limits.memory_overcommit {
            Some(_) => "",
            None => ", which is what the host's memory and the data folder's free space can hold",
        };
        let what = format!("the sandboxes' memory would add up to over {capacity_mib} MiB{why}");
        self.busy("memory_overcommit", &what)
    }

    /// For a VM that doesn't wait for the governor to make room.
    pub(crate) fn check_memory(&self) -> Result<()> {
        let reserve = self.limits.memory_reserve_mib;
        if self.memory().available_bytes < u64::from(reserve) << 20 {
            let why = format!("the host has under {reserve} MiB of memory available");
            return Err(self.busy("memory_reserve_mib", &why));
        }
        Ok(())
    }
}
