//! Gives a clone's Chromium random numbers of its own.
//!
//! BoringSSL keeps a generator in each thread, and on some CPUs mixes nothing fresh into it. So all
//! clones would make the same TLS keys and ids. It does reseed after a fork, which it notices by a
//! page that the kernel wipes in the child (`MADV_WIPEONFORK`). We wipe such pages ourselves.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use procfs::process::{Process, VmFlags, all_processes};
use rustix::process::{Pid, Signal, kill_process};

const STOP_INTERVAL: Duration = Duration::from_millis(20);

/// The jail's processes, which stay stopped in the template. So what is found out about them there,
/// which takes long, still holds in a clone.
pub struct Stopped(Vec<(Pid, Vec<Region>)>);

/// A start and an end.
type Region = (u64, u64);

impl Stopped {
    /// Blocks until none of them runs.
    pub fn stop_all() -> Result<Self> {
        let mut stopped = HashSet::new();
        loop {
            // Only the jail's processes have another owner. One that can't be read has ended.
            let is_jailed =
                |it: &Process| it.is_alive() && it.status().is_ok_and(|it| it.ruid != 0);
            let jailed: Vec<_> = all_processes()?.flatten().filter(is_jailed).collect();
            // One that has stopped since the last listing may have forked before that.
            if jailed.iter().all(|process| stopped.contains(&process.pid)) {
                return jailed.iter().map(regions).collect::<Result<_>>().map(Self);
            }
            for process in jailed {
                let _ = kill_process(pid_of(&process)?, Signal::STOP);
                stopped.extend(is_stopped(&process).then_some(process.pid));
            }
            std::thread::sleep(STOP_INTERVAL);
        }
    }

    /// The kernel's own generator must have been reseeded already.
    pub fn reseed_and_continue(self) -> Result<()> {
        for (pid, regions) in &self.0 {
            let memory = File::options().write(true).open(format!("/proc/{pid}/mem"))?;
            for &(start, end) in regions {
                memory.write_all_at(&vec![0; (end - start).try_into()?], start)?;
            }
        }
        Ok(self.0.iter().try_for_each(|(pid, _)| kill_process(*pid, Signal::CONT))?)
    }
}

fn pid_of(process: &Process) -> Result<Pid> {
    Pid::from_raw(process.pid).context("a process has no id")
}

fn is_stopped(process: &Process) -> bool {
    let mut threads = process.tasks().into_iter().flatten().flatten();
    threads.all(|thread| thread.stat().is_ok_and(|stat| stat.state == 'T'))
}

fn regions(process: &Process) -> Result<(Pid, Vec<Region>)> {
    let maps = process.smaps()?.into_iter();
    let wiped = maps.filter(|map| map.extension.vm_flags.contains(VmFlags::WF));
    Ok((pid_of(process)?, wiped.map(|map| map.address).collect()))
}
