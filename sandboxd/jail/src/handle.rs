//! What the governor has of a jail: its cgroup's counters and settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, RwLock};
use tokio::time::timeout;

use crate::cgroup::Cgroup;
use crate::process::{EXIT_TIMEOUT, Process};
use crate::throttle::{Device, Transfers, lift_limits};

/// The cgroup in which the processes that swap jails out run, beside the jails' own.
pub(crate) const SWAPPERS: &str = "swappers";

/// Keeps a jail from being reused while it has a [`JailHandle`], whose holder would otherwise act
/// on the next tenant.
#[derive(Clone, Debug, Default)]
pub(crate) struct Handles {
    in_use: Arc<RwLock<()>>,
    weight: Arc<Mutex<CpuWeight>>,
}

/// What a jail gets of a busy host's CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CpuShare {
    /// Its sandboxes' shares, divided by this.
    DividedBy(u32),
    /// Only what no other jail wants. A kernel that can't do that gives it the least weight.
    Spare,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct CpuWeight {
    sandboxes: u32,
    share: CpuShare,
    /// False until this daemon has set it. The last one may have left any value.
    is_set: bool,
}

impl Default for CpuWeight {
    fn default() -> Self {
        Self { sandboxes: 1, share: CpuShare::DividedBy(1), is_set: false }
    }
}

impl Handles {
    pub fn handle(&self, cgroup: &Cgroup, process: &Arc<Process>) -> JailHandle {
        let in_use = self.in_use.clone().try_read_owned().expect("only cleaning locks it");
        let (cgroup, process) = (cgroup.clone(), process.clone());
        JailHandle { cgroup, process, handles: self.clone(), _in_use: in_use }
    }

    /// Waits until no handle is left, and undoes what their holders have set.
    pub async fn reset(&self, cgroup: &Cgroup) -> Result<()> {
        drop(
            timeout(EXIT_TIMEOUT, self.in_use.write())
                .await
                .context("it is still being swapped")?,
        );
        lift_limits(cgroup);
        // This fails only if the cgroup is gone.
        let _ = self.change_weight(cgroup, |weight| *weight = CpuWeight::default());
        Ok(())
    }

    pub fn set_sandboxes(&self, cgroup: &Cgroup, count: u32) -> Result<()> {
        self.change_weight(cgroup, |weight| weight.sandboxes = count.max(1))
    }

    fn change_weight(&self, cgroup: &Cgroup, change: impl FnOnce(&mut CpuWeight)) -> Result<()> {
        let mut weight = self.weight.lock();
        let before = *weight;
        change(&mut weight);
        weight.is_set = true;
        match weight.share {
            _ if *weight == before => Ok(()),
            CpuShare::DividedBy(divisor) => cgroup.set_cpu_weight(weight.sandboxes, divisor),
            CpuShare::Spare => cgroup.set_cpu_idle(),
        }
    }
}

#[derive(Debug)]
pub struct JailHandle {
    cgroup: Cgroup,
    process: Arc<Process>,
    handles: Handles,
    _in_use: OwnedRwLockReadGuard<()>,
}

impl JailHandle {
    /// The pid of the jail's first process.
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    /// Its folder in the hierarchy of version 2, which is the one that can freeze.
    pub fn unified_folder(&self) -> Result<PathBuf> {
        self.cgroup.unified_folder().context("cgroup v2 is not mounted, alone or beside v1")
    }

    /// Creates the swappers' cgroup if there is none, and returns its folders.
    pub fn swappers_cgroup(&self) -> Result<Vec<PathBuf>> {
        let cgroup = self.cgroup.sibling(SWAPPERS);
        cgroup.create().map(|()| cgroup.folders().to_vec())
    }

    pub fn cpu_time(&self) -> Duration {
        self.cgroup.cpu_time()
    }

    /// Its anonymous and shared memory, and the part of its page cache that is yet to be written.
    pub fn held_and_dirty_bytes(&self) -> (u64, u64) {
        let stat = self.cgroup.memory_stat();
        (stat.held_bytes(), stat.sum(&["file_dirty", "dirty"]))
    }

    /// What it has read and written there so far. A jail from before an upgrade may not count that.
    pub fn transfers(&self, device: &Device) -> Option<Transfers> {
        device.used_by(&self.cgroup)
    }

    pub fn limit_transfers(&self, device: &Device, rate: Option<Transfers>) -> std::io::Result<()> {
        device.limit(&self.cgroup, rate)
    }

    pub fn lift_disk_limits(&self) {
        lift_limits(&self.cgroup);
    }

    /// How many sandboxes' shares of the CPU it has, before [`Self::set_cpu_share`].
    pub fn cpu_weight(&self) -> u32 {
        self.handles.weight.lock().sandboxes
    }

    pub fn set_cpu_share(&self, share: CpuShare) -> Result<()> {
        self.handles.change_weight(&self.cgroup, |weight| weight.share = share)
    }
}
