//! The process that has a sandbox's VMM map a new snapshot's pages. The VMM would die with its
//! tracer, so this is a process of its own, which outlives a daemon that crashes. The next daemon
//! waits for it, as for a swapper, before it lets the guest run.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{FileRange, map_ranges};

/// The hidden subcommand that must call [`run_remapper`].
pub const REMAPPER_COMMAND: &str = "remapper";

#[derive(Debug, Serialize, Deserialize)]
pub struct RemapJob {
    pub vmm: u32,
    /// The cgroups that the remapper joins, so that it doesn't end with the daemon's.
    pub own_cgroups: Vec<PathBuf>,
    pub daemon: u32,
    /// The daemon's descriptors.
    pub files: Vec<RawFd>,
    pub ranges: Vec<FileRange>,
}

/// Its standard input is a [`RemapJob`] as JSON.
pub fn run_remapper() -> Result<()> {
    let job: RemapJob = serde_json::from_reader(BufReader::new(io::stdin()))?;
    rustix::process::setsid()?;
    for cgroup in &job.own_cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0").context("joining the swappers' cgroup")?;
    }
    // This fails if the daemon has died before the next one could have seen this process.
    let files = job.files.iter().map(|file| File::open(format!("/proc/{}/fd/{file}", job.daemon)));
    map_ranges(job.vmm, &files.collect::<io::Result<Vec<_>>>()?, &job.ranges)
}
