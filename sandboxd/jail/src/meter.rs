//! Measures the resources used in a slot: by one process for a VM, or by many for a container.

use std::io;
use std::time::Duration;

use crate::cgroup::Cgroup;

#[derive(Clone, Debug)]
pub struct Meter {
    pub(crate) pid: u32,
    pub(crate) cgroup: Cgroup,
}

impl Meter {
    /// The pid of the VMM or the supervisor.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The pids of all processes in a container's slot, or `None` for a VM.
    pub fn container_pids(&self) -> Option<Vec<u32>> {
        self.cgroup.container_cpu_time().map(|_| self.cgroup.pids())
    }

    /// The slot's anonymous and shared memory, whether or not a process maps it.
    pub fn held_bytes(&self) -> u64 {
        self.cgroup.memory_stat().held_bytes()
    }

    pub fn cpu_time(&self) -> io::Result<Duration> {
        self.cgroup.container_cpu_time().map_or_else(|| crate::cpu_time(self.pid), Ok)
    }
}
