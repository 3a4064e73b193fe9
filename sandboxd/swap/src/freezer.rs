//! Freezes a cgroup of version 2, and lists what is in it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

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
        while !has_kernel_thread && !self.read("cgroup.events")?.contains("frozen 1") {
            ensure!(began.elapsed() < FREEZE_TIMEOUT, "it did not freeze in {FREEZE_TIMEOUT:?}");
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    pub(crate) fn cpu_time(&self) -> io::Result<Duration> {
        sandboxd_sys::cgroup::cpu_time(&self.folder)
    }

    /// The threads in it and in the groups below it.
    pub(crate) fn threads(&self) -> Result<Vec<u32>> {
        let mut threads = Vec::new();
        for group in walkdir::WalkDir::new(&self.folder).into_iter().filter_entry(is_folder) {
            for line in fs::read_to_string(group?.path().join("cgroup.threads"))?.lines() {
                threads.push(line.parse()?);
            }
        }
        Ok(threads)
    }

    fn read(&self, name: &str) -> io::Result<String> {
        fs::read_to_string(self.folder.join(name))
    }
}

fn is_folder(entry: &walkdir::DirEntry) -> bool {
    entry.file_type().is_dir()
}

/// The fields of a thread's `stat` that follow its name, from its state on. They are empty if it
/// has ended.
pub fn stat_fields(thread: u32) -> Vec<String> {
    let stat = fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(after_name).split_whitespace().map(Into::into).collect()
}

pub fn is_kernel_thread(thread: u32) -> bool {
    let flags = stat_fields(thread).get(6).and_then(|flags| flags.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & libc::PF_KTHREAD.cast_unsigned() != 0)
}
