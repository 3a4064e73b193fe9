//! Freezes a cgroup of version 2, and lists what is in it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandboxd_sys::cgroup::{self, stat_fields};

/// A thread that waits for the disk freezes only when that has answered.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_micros(300);

#[derive(Debug)]
pub struct Freezer {
    folder: PathBuf,
    switch: File,
}

impl Freezer {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("cgroup.freeze");
        let switch = File::options().read(true).write(true).open(&path);
        let switch = switch.with_context(|| format!("opening {}", path.display()))?;
        Ok(Self { folder: folder.into(), switch })
    }

    /// Returns at once. The threads stop or go on a moment later.
    pub fn set(&self, is_frozen: bool) -> io::Result<()> {
        self.switch.write_all_at(if is_frozen { b"1" } else { b"0" }, 0)
    }

    /// Whether it has been told to freeze.
    pub(crate) fn is_set(&self) -> io::Result<bool> {
        let mut digit = [0];
        self.switch.read_exact_at(&mut digit, 0).map(|()| digit == *b"1")
    }

    /// Blocks until every thread has stopped. The kernel can't tell that of a group with a thread
    /// of its own, such as KVM puts beside a VMM before Linux 6.13, so then this returns early.
    pub(crate) fn freeze(&self) -> Result<()> {
        self.set(true)?;
        let (began, has_kernel_thread) =
            (Instant::now(), self.threads()?.into_iter().any(is_kernel_thread));
        while !has_kernel_thread && !cgroup::is_frozen(&self.folder)? {
            ensure!(began.elapsed() < FREEZE_TIMEOUT, "it did not freeze in {FREEZE_TIMEOUT:?}");
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    pub(crate) fn cpu_time(&self) -> io::Result<Duration> {
        cgroup::cpu_time(&self.folder)
    }

    pub(crate) fn threads(&self) -> io::Result<Vec<u32>> {
        cgroup::threads(&self.folder)
    }
}

pub fn is_kernel_thread(thread: u32) -> bool {
    let flags = stat_fields(thread).get(6).and_then(|flags| flags.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & libc::PF_KTHREAD.cast_unsigned() != 0)
}
