//! How much memory the daemon and its jails may use, and how much of that is left.
//!
//! The limits are the host's memory and those of the daemon's cgroup and its ancestors. Jails lie
//! outside the daemon's cgroup, so that they outlive it, but they count against its limits here.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use guest_protocol::Meminfo;

use crate::cgroup::{Cgroup, Hierarchy, MemoryStat, parent_cgroup};

/// The jails' own limit is this far below the daemon's, so that the kernel finds them at fault.
const DAEMON_BYTES: u64 = 48 << 20;
/// Mapped files count as used up to one part in this many of a limit. They are what guests run on,
/// and evicting them would only make the guests read them again. A larger amount is mostly cold.
const MAPPED_SHARE: u64 = 4;
/// If all the jails' threads have waited for memory for this part of the time, it is too short.
const STALLED_PERCENT: f32 = 10.0;

/// The state of the limit that has the least room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Headroom {
    pub total_bytes: u64,
    pub available_bytes: i64,
    /// Whether the kernel reports that jails wait for memory, whatever seems to be available.
    pub is_stalled: bool,
}

#[derive(Debug)]
pub struct MemoryBudget {
    hierarchy: Hierarchy,
    root: PathBuf,
    /// The daemon's cgroup and its ancestors.
    own: Vec<PathBuf>,
    jails: Cgroup,
    /// The groups that have a limit, with that limit.
    limits: Vec<(PathBuf, u64)>,
    jails_limit: Option<Option<u64>>,
}

impl MemoryBudget {
    /// `slots` is the folder of the slot pool, whose cgroup has all the jails.
    pub fn open(slots: &Path) -> Result<Self> {
        let (hierarchy, root) = (Hierarchy::detect()?, Cgroup::root()?.memory_folder().to_owned());
        let controller = if hierarchy == Hierarchy::V2 { "" } else { "memory" };
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let path = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        });
        let own = root.join(path.context("the daemon is in no memory cgroup")?.trim_matches('/'));
        let own = own.ancestors().filter(|it| it.starts_with(&root)).map(Path::to_owned).collect();
        let jails = parent_cgroup(slots)?;
        jails.create_as_parent()?;
        let mut budget =
            Self { hierarchy, root, own, jails, limits: Vec::new(), jails_limit: None };
        budget.reread_limits();
        Ok(budget)
    }

    /// Follows any change of the limits, and passes the lowest on to the jails' own cgroup.
    pub fn reread_limits(&mut self) {
        let names: &[_] = match self.hierarchy {
            Hierarchy::V2 => &["memory.max", "memory.high"],
            Hierarchy::Hybrid => &["memory.limit_in_bytes"],
        };
        let limited = |folder: &PathBuf| {
            let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
            // Version 1 shows a huge number for no limit.
            let limit = names.iter().filter_map(read).filter(|&bytes: &u64| bytes < 1 << 60).min();
            Some((folder.clone(), limit?))
        };
        self.limits = self.own.iter().filter_map(limited).collect();
        let lowest = self.limits.iter().map(|it| it.1.saturating_sub(DAEMON_BYTES)).min();
        // A limit below what they use would have the kernel kill one, and the governor will soon
        // have made room.
        let fits = lowest.is_none_or(|limit| used_bytes(&self.jails.memory_stat(), limit) < limit);
        if self.jails_limit != Some(lowest) && fits && self.jails.limit_memory(lowest).is_ok() {
            self.jails_limit = Some(lowest);
        }
    }

    pub fn measure(&self) -> Result<Headroom> {
        let host = Meminfo::read()?;
        let total = host.bytes("MemTotal")?;
        let unmapped = host.bytes("Mapped")?.saturating_sub(host.bytes("Shmem")?);
        let protected = unmapped.min(total / MAPPED_SHARE);
        let mut left = host.bytes("MemAvailable")?.cast_signed() - protected.cast_signed();
        let mut total_bytes = total;
        for (folder, limit) in &self.limits {
            let mut stat = MemoryStat::read(folder);
            if *folder != self.root {
                stat.add(&self.jails.memory_stat());
            }
            left = left.min(limit.cast_signed() - used_bytes(&stat, *limit).cast_signed());
            total_bytes = total_bytes.min(*limit);
        }
        Ok(Headroom { total_bytes, available_bytes: left, is_stalled: self.is_stalled() })
    }

    fn is_stalled(&self) -> bool {
        let percent = || {
            let text = fs::read_to_string(self.jails.unified_folder()?.join("memory.pressure"));
            text.ok()?.split_once("full avg10=")?.1.split(' ').next()?.parse::<f32>().ok()
        };
        percent().is_some_and(|percent| percent >= STALLED_PERCENT)
    }
}

/// What the kernel can't take from a group and those below it, or should not. The names that begin
/// with `total_` are those of version 1, which doesn't list the kernel's own memory.
fn used_bytes(stat: &MemoryStat, limit: u64) -> u64 {
    if stat.sum(&["total_rss", "total_cache"]) > 0 {
        let files = stat.sum(&["total_active_file", "total_inactive_file"]);
        let mapped = stat.sum(&["total_mapped_file"]).min(files).min(limit / MAPPED_SHARE);
        return stat.sum(&["total_rss", "total_shmem", "total_unevictable"]) + mapped;
    }
    let files = stat.sum(&["active_file", "inactive_file"]);
    let mapped = stat.sum(&["file_mapped"]).min(files).min(limit / MAPPED_SHARE);
    let kernel = ["kernel_stack", "pagetables", "sec_pagetables", "slab_unreclaimable", "sock"];
    stat.sum(&["anon", "shmem", "unevictable"]) + stat.sum(&kernel) + mapped
}
