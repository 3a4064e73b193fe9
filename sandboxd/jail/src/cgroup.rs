//! Each jail's cgroup, on hosts with cgroup v2 and on hybrid ones.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sandboxd_sys::cgroup::cpu_time;
use sha2::{Digest, Sha256};

use crate::process::Process;

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// The hierarchies that hybrid hosts use to track processes. A VMM must leave the daemon's group in
/// these too, or systemd would kill it along with the service.
const TRACKING: [&str; 2] = ["unified", "systemd"];
/// Version 1's name for the controller of disk I/O. A host may lack it.
const BLKIO: &str = "blkio";
const CPU_PERIOD_MICROS: u64 = 100_000;
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// The name of the parent cgroup of the jails whose slots are in `folder`.
pub(crate) fn cgroup_name(folder: &Path) -> String {
    let digest = Sha256::digest(folder.as_os_str().as_encoded_bytes());
    format!("sandboxd-{}", data_encoding::HEXLOWER.encode(&digest[..6]))
}

pub(crate) fn parent_cgroup(folder: &Path) -> Result<Cgroup> {
    Ok(Cgroup::root()?.child(&cgroup_name(folder)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub memory_bytes: u64,
    pub millicores: u32,
    pub threads: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    V2,
    /// Cgroup v1 and v2 are both mounted, and the controllers are on v1.
    Hybrid,
}

impl Hierarchy {
    pub fn detect() -> Result<Self> {
        let offered = fs::read_to_string(format!("{ROOT}/cgroup.controllers")).unwrap_or_default();
        if CONTROLLERS.iter().all(|name| offered.split_whitespace().any(|word| word == *name)) {
            return Ok(Self::V2);
        }
        if CONTROLLERS.iter().all(|name| Path::new(ROOT).join(name).join("cgroup.procs").exists()) {
            return Ok(Self::Hybrid);
        }
        bail!("{ROOT} lacks one of the memory, cpu and pids controllers; enable or delegate them")
    }
}

/// One cgroup, as a folder in each hierarchy. The folders for [`CONTROLLERS`] come first, in that
/// order.
#[derive(Clone, Debug)]
pub struct Cgroup {
    hierarchy: Hierarchy,
    folders: Vec<PathBuf>,
}

impl Cgroup {
    pub fn root() -> Result<Self> {
        let hierarchy = Hierarchy::detect()?;
        let root = Path::new(ROOT);
        let folders = match hierarchy {
            Hierarchy::V2 => vec![root.to_owned()],
            Hierarchy::Hybrid => (CONTROLLERS.iter().chain(&TRACKING).chain([&BLKIO]))
                .map(|name| root.join(name))
                .filter(|mount| mount.join("cgroup.procs").exists())
                .collect(),
        };
        Ok(Self { hierarchy, folders })
    }

    /// Creates or finds a top-level group whose children can be limited.
    pub fn create_as_parent(&self) -> Result<()> {
        self.create()?;
        if self.hierarchy == Hierarchy::V2 {
            for group in [&Self::root()?, self] {
                group.set("cgroup.subtree_control", "+memory +cpu +pids")?;
                let _ = group.set("cgroup.subtree_control", "+io");
            }
        }
        Ok(())
    }

    pub fn child(&self, name: &str) -> Self {
        let folders = self.folders.iter().map(|folder| folder.join(name)).collect();
        Self { hierarchy: self.hierarchy, folders }
    }

    pub fn sibling(&self, name: &str) -> Self {
        let folders = self.folders.iter().map(|folder| folder.with_file_name(name)).collect();
        Self { hierarchy: self.hierarchy, folders }
    }

    pub fn memory_folder(&self) -> &Path {
        &self.folders[0]
    }

    /// Its folder in the hierarchy of version 2, if that is mounted.
    pub fn unified_folder(&self) -> Option<PathBuf> {
        let is_unified = |folder: &&PathBuf| {
            self.hierarchy == Hierarchy::V2 || folder.starts_with(Path::new(ROOT).join(TRACKING[0]))
        };
        self.folders.iter().find(is_unified).cloned()
    }

    /// Its folder for the controller of disk I/O, if the host has that.
    pub(crate) fn io_folder(&self) -> Option<(Hierarchy, &Path)> {
        let is_for_io = |folder: &&PathBuf| {
            self.hierarchy == Hierarchy::V2 || folder.starts_with(Path::new(ROOT).join(BLKIO))
        };
        Some((self.hierarchy, self.folders.iter().find(is_for_io)?))
    }

    /// Does nothing for a group that can't be frozen, or has been removed.
    pub fn thaw(&self) -> io::Result<()> {
        let switch = self.unified_folder().map(|folder| folder.join("cgroup.freeze"));
        switch.filter(|path| path.exists()).map_or(Ok(()), |path| fs::write(path, "0"))
    }

    pub fn folders(&self) -> &[PathBuf] {
        &self.folders
    }

    pub fn create(&self) -> Result<()> {
        self.folders.iter().try_for_each(|folder| {
            fs::create_dir_all(folder)
                .with_context(|| format!("creating the cgroup {}", folder.display()))
        })
    }

    pub fn remove(&self) -> io::Result<()> {
        self.folders.iter().try_for_each(|folder| match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        })
    }

    /// Removes the nested cgroups that a container has created.
    pub fn remove_children(&self) -> io::Result<()> {
        self.folders.iter().flat_map(|folder| descendants(folder)).try_for_each(fs::remove_dir)
    }

    pub fn has_container(&self) -> bool {
        self.container_cpu_time().is_some()
    }

    pub fn container_cpu_time(&self) -> Option<Duration> {
        cpu_time(&self.unified_folder()?.join("guest")).ok()
    }

    pub fn cpu_time(&self) -> Duration {
        self.unified_folder().and_then(|folder| cpu_time(&folder).ok()).unwrap_or_default()
    }

    pub fn pids(&self) -> Vec<u32> {
        let lists = (self.folders.iter())
            .flat_map(|folder| descendants(folder).into_iter().chain([folder.clone()]))
            .filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok());
        let mut pids: Vec<u32> =
            lists.collect::<String>().lines().filter_map(|pid| pid.parse().ok()).collect();
        pids.sort_unstable();
        pids.dedup();
        pids
    }

    pub fn processes(&self) -> Vec<Process> {
        let mut processes: Vec<_> =
            self.pids().into_iter().filter_map(|pid| Process::open(pid).ok()).collect();
        // A pid may have been reused by an unrelated process before its pidfd was opened.
        let members = self.pids();
        processes.retain(|process| members.contains(&process.pid));
        processes
    }

    /// Kills every process in the group, and waits until all are gone.
    pub async fn empty(&self) -> Result<()> {
        let started = Instant::now();
        while !self.pids().is_empty() {
            ensure!(started.elapsed() < KILL_TIMEOUT, "a process in it won't die");
            self.processes().iter().for_each(Process::kill);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub async fn destroy(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            self.empty().await?;
            let cgroup = self.clone();
            let remove = move || cgroup.remove_children().and_then(|()| cgroup.remove());
            match tokio::task::spawn_blocking(remove).await? {
                Ok(()) => return Ok(()),
                // The kernel may still be removing a dead process from the group.
                Err(_) if started.elapsed() < KILL_TIMEOUT => {
                    tokio::time::sleep(POLL_INTERVAL).await
                }
                Err(error) => return Err(error).context("removing its cgroup"),
            }
        }
    }

    pub fn memory_stat(&self) -> MemoryStat {
        MemoryStat::read(self.memory_folder())
    }

    /// Limits only its memory, or lifts that limit.
    pub fn limit_memory(&self, bytes: Option<u64>) -> Result<()> {
        let (name, none) = match self.hierarchy {
            Hierarchy::V2 => ("memory.max", "max"),
            Hierarchy::Hybrid => ("memory.limit_in_bytes", "-1"),
        };
        self.set(name, bytes.map_or(none.into(), |bytes| bytes.to_string()))
    }

    pub fn limit(&self, limits: Limits) -> Result<()> {
        let quota = u64::from(limits.millicores) * CPU_PERIOD_MICROS / 1000;
        self.set("pids.max", limits.threads)?;
        match self.hierarchy {
            Hierarchy::V2 => {
                self.set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
                self.set("memory.max", limits.memory_bytes)?;
                self.set_if_offered("memory.swap.max", limits.memory_bytes)
            }
            Hierarchy::Hybrid => {
                self.set("cpu.cfs_quota_us", quota)?;
                // The limit on memory and swap together may never lie below the one on memory.
                self.set_if_offered("memory.memsw.limit_in_bytes", -1)?;
                self.set("memory.limit_in_bytes", limits.memory_bytes)?;
                self.set_if_offered("memory.memsw.limit_in_bytes", 2 * limits.memory_bytes)
            }
        }
    }

    /// Gives the group `count / divisor` times the CPU that a new group gets on a busy host.
    pub fn set_cpu_weight(&self, count: u32, divisor: u32) -> Result<()> {
        // An idle group refuses a weight.
        self.set_if_offered("cpu.idle", 0)?;
        // Cgroup v2 accepts weights from 1 to 10,000, and v1 from 2.
        let count = count.clamp(1, 100);
        match self.hierarchy {
            Hierarchy::V2 => self.set("cpu.weight", (100 * count / divisor).max(1)),
            Hierarchy::Hybrid => self.set("cpu.shares", (1024 * count / divisor).max(2)),
        }
    }

    /// Puts the group in the scheduler's idle class, until it is given a weight.
    pub fn set_cpu_idle(&self) -> Result<()> {
        self.set_cpu_weight(1, u32::MAX)?;
        self.set_if_offered("cpu.idle", 1)
    }

    /// Resets the counters that the kernel lets us reset. No guest can read the others.
    pub fn reset_counters(&self) -> Result<()> {
        self.set_if_offered("memory.max_usage_in_bytes", 0)?;
        self.set_if_offered("memory.failcnt", 0)
    }

    pub fn oom_kills(&self) -> u64 {
        let name = match self.hierarchy {
            Hierarchy::V2 => "memory.events",
            Hierarchy::Hybrid => "memory.oom_control",
        };
        let text = fs::read_to_string(self.file(name)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    fn file(&self, name: &str) -> PathBuf {
        let controller = CONTROLLERS.iter().position(|controller| name.starts_with(controller));
        let index = controller.filter(|_| self.hierarchy == Hierarchy::Hybrid).unwrap_or(0);
        self.folders[index].join(name)
    }

    fn set(&self, name: &str, value: impl ToString) -> Result<()> {
        let (path, value) = (self.file(name), value.to_string());
        fs::write(&path, &value).with_context(|| format!("writing '{value}' to {}", path.display()))
    }

    fn set_if_offered(&self, name: &str, value: impl ToString) -> Result<()> {
        if self.file(name).exists() { self.set(name, value) } else { Ok(()) }
    }
}

/// A group's counters of memory, by their names. One that can't be read has none.
#[derive(Debug)]
pub struct MemoryStat(HashMap<String, u64>);

impl MemoryStat {
    pub fn read(folder: &Path) -> Self {
        let text = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let counts = text.lines().filter_map(|line| line.split_once(' '));
        Self(counts.filter_map(|(name, count)| Some((name.into(), count.parse().ok()?))).collect())
    }

    pub fn add(&mut self, other: &Self) {
        for (name, count) in &other.0 {
            let own = self.0.entry(name.clone()).or_default();
            *own = own.saturating_add(*count);
        }
    }

    pub fn sum(&self, names: &[&str]) -> u64 {
        names.iter().filter_map(|name| self.0.get(*name)).sum()
    }

    /// Its anonymous and shared memory. The first is called `anon` in v2 and `rss` in v1.
    pub fn held_bytes(&self) -> u64 {
        self.sum(&["anon", "rss", "shmem"])
    }
}

/// Lists all cgroups below `folder`, children before their parents, so that they can be removed in
/// order.
fn descendants(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children
        .flat_map(|child| descendants(&child.path()).into_iter().chain([child.path()]))
        .collect()
}
