//! Keeps commands from starving the agent or each other, and finds all of a command's children.
//!
//! ```text
//! /agent          the agent: priority on the CPU, and memory that is never reclaimed
//! /commands       at most the memory and the pids that the agent can spare
//! /commands/<n>   one command and whatever it starts
//! ```
//!
//! In a container, `/commands` already exists and has no controllers.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use guest_protocol::Meminfo;
use guest_protocol::container::MEMORY_EVENTS;
use parking_lot::Mutex;

const ROOT: &str = "/sys/fs/cgroup";
const RESERVED_BYTES: u64 = 32 << 20;
const RESERVED_PIDS: u64 = 256;

pub fn set_up_cgroups() -> Result<()> {
    let available = Meminfo::read()?.bytes("MemAvailable")?;
    let threads: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse()?;
    fs::create_dir(format!("{ROOT}/agent"))?;
    fs::create_dir(format!("{ROOT}/commands"))?;
    for (file, value) in [
        ("cgroup.subtree_control", "+cpu +memory +pids".to_owned()),
        ("agent/cgroup.procs", "0".to_owned()),
        ("agent/cpu.weight", "10000".to_owned()),
        ("agent/memory.min", RESERVED_BYTES.to_string()),
        ("commands/cgroup.subtree_control", "+cpu".to_owned()),
        ("commands/memory.max", available.saturating_sub(RESERVED_BYTES).to_string()),
        ("commands/pids.max", threads.saturating_sub(RESERVED_PIDS).to_string()),
    ] {
        fs::write(format!("{ROOT}/{file}"), value).with_context(|| format!("setting {file}"))?;
    }
    Ok(())
}

/// Freezes or thaws all commands.
pub fn freeze_commands(is_frozen: bool) -> io::Result<()> {
    fs::write(format!("{ROOT}/commands/cgroup.freeze"), if is_frozen { "1" } else { "0" })
}

/// How many processes have been killed so far because memory ran out.
pub fn oom_kills() -> u64 {
    let events = fs::read_to_string(format!("{ROOT}/commands/memory.events"))
        .or_else(|_| fs::read_to_string(MEMORY_EVENTS))
        .unwrap_or_default();
    events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

pub struct Cgroup(PathBuf);

/// Cgroups that can't be removed yet, because a child of their ended command is still running.
static STILL_IN_USE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

impl Cgroup {
    pub fn create() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = format!("{ROOT}/commands/{}", NEXT.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&path)?;
        Ok(Self(path.into()))
    }

    pub fn open(&self) -> io::Result<File> {
        File::open(&self.0)
    }

    pub fn kill(&self) -> io::Result<()> {
        fs::write(self.0.join("cgroup.kill"), "1")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let mut in_use = STILL_IN_USE.lock();
        in_use.push(std::mem::take(&mut self.0));
        in_use.retain(|path| {
            fs::remove_dir(path).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
        });
    }
}
