//! The container's subtree of the slot's cgroup. No controllers are enabled in it, so the container
//! can't change any limit. The agent creates a cgroup in it for each command.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::chown;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub const GUEST: &str = "/cgroup/guest";
const COMMANDS: &str = "/cgroup/guest/commands";
const MAX_GROUPS: &str = "8192";

pub fn create(first_id: u32) -> Result<()> {
    create_for(first_id, GUEST)?;
    fs::write(format!("{GUEST}/cgroup.max.depth"), "2")?;
    fs::write(format!("{GUEST}/cgroup.max.descendants"), MAX_GROUPS)?;
    create_for(first_id, COMMANDS)
}

fn create_for(id: u32, folder: &str) -> Result<()> {
    fs::create_dir(folder).with_context(|| format!("creating the cgroup {folder}"))?;
    for name in ["", "cgroup.procs", "cgroup.kill"] {
        chown(format!("{folder}/{name}"), Some(id), Some(id))?;
    }
    Ok(())
}

/// Freezes the container, and returns when every process has stopped.
pub fn freeze() -> Result<()> {
    fs::write(format!("{GUEST}/cgroup.freeze"), "1")?;
    while !sandboxd_sys::cgroup::is_frozen(GUEST.as_ref())? {
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

pub fn thaw() -> Result<()> {
    Ok(fs::write(format!("{GUEST}/cgroup.freeze"), "0")?)
}

/// How often to repeat [`prepare_to_move`]. This is less than the kernel's shortest grace period,
/// after which the next move would be slow again.
pub const PREPARE_TO_MOVE_INTERVAL: Duration = Duration::from_millis(2);

/// Makes the next moves between cgroups fast. The first in a series of moves waits about 10 ms for
/// a kernel-wide grace period. This move changes nothing, and absorbs that wait while CRIU is
/// working.
pub fn prepare_to_move() -> Result<()> {
    Ok(fs::write(format!("{}/cgroup.procs", crate::supervisor_root::CGROUP), "0")?)
}

/// The pids of each command's processes, as the container sees them. We restore cgroup membership
/// ourselves, because CRIU would go by paths and owners on the host, which differ from slot to
/// slot.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Members(BTreeMap<u64, Vec<u32>>);

impl Members {
    pub fn read() -> Result<Self> {
        let mut commands = BTreeMap::new();
        // Root in the container may have removed this cgroup, or created children with other names.
        for entry in fs::read_dir(COMMANDS).into_iter().flatten().flatten() {
            if let Some(number) = entry.file_name().to_str().and_then(|name| name.parse().ok()) {
                let pids = fs::read_to_string(entry.path().join("cgroup.procs"))?;
                commands.insert(number, pids.lines().filter_map(pid_inside).collect());
            }
        }
        Ok(Self(commands))
    }

    pub fn create_groups(&self, first_id: u32) -> Result<()> {
        self.0.keys().try_for_each(|number| create_for(first_id, &format!("{COMMANDS}/{number}")))
    }

    /// Moves each restored process to its group, before any of them runs.
    pub fn move_to_cgroups(&self) -> Result<()> {
        let groups: HashMap<_, _> = (self.0.iter())
            .flat_map(|(number, pids)| pids.iter().map(move |pid| (*pid, number)))
            .collect();
        for pid in
            fs::read_to_string(format!("{}/cgroup.procs", crate::supervisor_root::CGROUP))?.lines()
        {
            let group = match pid_inside(pid).map(|inside| groups.get(&inside)) {
                None => continue,
                Some(None) => GUEST.into(),
                Some(Some(number)) => format!("{COMMANDS}/{number}"),
            };
            fs::write(format!("{group}/cgroup.procs"), pid)
                .with_context(|| format!("moving process {pid} to {group}"))?;
        }
        Ok(())
    }
}

/// The anonymous memory of the container's processes, in RAM and in swap, summed per process.
pub fn anonymous_bytes() -> Result<u64> {
    let mut kib = 0;
    // The supervisor's /proc has the container's processes and itself.
    for entry in fs::read_dir("/proc")? {
        let status = entry?.file_name().to_str().and_then(Status::of);
        if let Some(status) = status.filter(|it| it.pid_inside().is_some()) {
            let field = |name| status.field(name, 0).unwrap_or(0);
            kib += field("RssAnon:") + field("VmSwap:");
        }
    }
    Ok(kib << 10)
}

fn pid_inside(pid: &str) -> Option<u32> {
    Status::of(pid)?.pid_inside()
}

struct Status(String);

impl Status {
    fn of(pid: &str) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&status).into()))
    }

    /// The pid inside the container, or `None` for the supervisor and CRIU, which are outside it.
    fn pid_inside(&self) -> Option<u32> {
        self.field("NSpid:", 1)?.try_into().ok()
    }

    fn field(&self, name: &str, column: usize) -> Option<u64> {
        let numbers = self.0.lines().find_map(|line| line.strip_prefix(name))?;
        numbers.split_whitespace().nth(column)?.parse().ok()
    }
}
