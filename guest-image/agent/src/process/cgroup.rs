//! Keeps commands from starving the agent or each other, and finds all of a command's children.
//!
//! ```text
//! /agent                the agent: priority on the CPU, and memory that is never reclaimed
//! /guest                at most the memory and the pids that the agent can spare
//! /guest/commands/<n>   one command and whatever it starts
//! ```
//!
//! `/guest` is the root of a cgroup namespace, and is what is mounted. So the cgroups that Docker
//! or systemd makes are within its limits too, and are frozen with it. A container has the same
//! view, in which `commands` already exists and has no controllers.
#![expect(unsafe_code, reason = "unshare has no safe wrapper")]

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use guest_protocol::Meminfo;
use guest_protocol::container::MEMORY_EVENTS;
use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::boot::{INERT, mount};

const ROOT: &str = "/sys/fs/cgroup";
const RESERVED_BYTES: u64 = 32 << 20;
const RESERVED_PIDS: u64 = 256;

/// Must be called while the agent has only one thread.
pub fn set_up_cgroups() -> Result<()> {
    let available = Meminfo::read()?.bytes("MemAvailable")?;
    let threads: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse()?;
    let set = |file: &str, value: &str| {
        fs::write(format!("{ROOT}/{file}"), value).with_context(|| format!("setting {file}"))
    };
    // Without favordynmods, each command waits out an RCU grace period to join its cgroup.
    mount("cgroup2", ROOT, "cgroup2", INERT, "favordynmods")?;
    fs::create_dir(format!("{ROOT}/agent"))?;
    fs::create_dir_all(format!("{ROOT}/guest/commands"))?;
    set("cgroup.subtree_control", "+cpu +cpuset +memory +pids")?;
    // A namespace's root is the cgroup of the process that creates it.
    set("guest/cgroup.procs", "0")?;
    // SAFETY: only unsharing the table of descriptors could break another thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    set("agent/cgroup.procs", "0")?;
    set("agent/cpu.weight", "10000")?;
    set("agent/memory.min", &RESERVED_BYTES.to_string())?;
    set("guest/memory.max", &available.saturating_sub(RESERVED_BYTES).to_string())?;
    set("guest/pids.max", &threads.saturating_sub(RESERVED_PIDS).to_string())?;
    set("guest/cgroup.subtree_control", "+cpu")?;
    set("guest/commands/cgroup.subtree_control", "+cpu")?;
    unmount(ROOT, UnmountFlags::empty())?;
    mount("cgroup2", ROOT, "cgroup2", INERT, "")
}

/// Freezes or thaws every process but the agent.
pub fn freeze_commands(is_frozen: bool) -> io::Result<()> {
    fs::write(format!("{ROOT}/cgroup.freeze"), if is_frozen { "1" } else { "0" })
}

/// How many processes have been killed so far because memory ran out.
pub fn oom_kills() -> u64 {
    let events = fs::read_to_string(MEMORY_EVENTS)
        .or_else(|_| fs::read_to_string(format!("{ROOT}/memory.events")))
        .unwrap_or_default();
    events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// Opens the cgroup that systemd expects to be started in.
pub fn open_init_scope() -> io::Result<File> {
    let path = format!("{ROOT}/init.scope");
    fs::create_dir_all(&path).and_then(|()| File::open(path))
}

pub struct Cgroup(PathBuf);

/// Cgroups that can't be removed yet, because a child of their ended command is still running.
static STILL_IN_USE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

impl Cgroup {
    pub fn create() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = format!("{ROOT}/commands/{}", NEXT.fetch_add(1, Ordering::Relaxed));
        // systemd may remove `commands` while that is empty.
        fs::create_dir_all(&path)?;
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
