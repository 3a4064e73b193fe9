//! Kills renderers that spin or eat memory, and finds a browser that hangs.
//!
//! The watchdog reads `/proc`, which a stuck page can't delay. No renderer serves two contexts, so
//! a kill affects only one agent, and Chromium then reports which pages were in the renderer.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use procfs::process::{Process, Status, all_processes};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use serde_json::json;
use tokio::time::sleep;

use super::Dispatcher;
use crate::Settings;
use crate::router::ROOT;
use crate::settings::mib;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const PING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Record {
    used: Duration,
    /// The CPU time that the renderer has used without being seen idle.
    busy_time: Duration,
}

impl Record {
    /// Adds a sample, and halves the busy time if the renderer is idle. Even a busy page is often
    /// sampled while asleep, but a spinning one only rarely.
    fn note(&mut self, used: Duration, is_running: impl FnOnce() -> bool) {
        let new = used.saturating_sub(std::mem::replace(&mut self.used, used));
        self.busy_time =
            if !new.is_zero() && is_running() { self.busy_time + new } else { self.busy_time / 2 };
    }
}

pub async fn watch(dispatcher: &Arc<Dispatcher>) -> Result<Infallible> {
    let mut records = HashMap::new();
    let sample = async {
        loop {
            sleep(CHECK_INTERVAL).await;
            // This is the jail's first process, so it must reap orphans.
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
            records = sample(&dispatcher.settings, std::mem::take(&mut records));
        }
    };
    let ping = async {
        loop {
            sleep(PING_INTERVAL).await;
            dispatcher
                .call(ROOT, "Browser.getVersion", json!({}))
                .await
                .context("Chromium hangs")?;
        }
    };
    tokio::select! {
        never = sample => never,
        hung = ping => hung,
    }
}

fn sample(settings: &Settings, mut records: HashMap<Pid, Record>) -> HashMap<Pid, Record> {
    let check = |process: Process| {
        let pid = Pid::from_raw(process.pid)?;
        let mut record =
            records.remove(&pid).or_else(|| is_renderer(&process).then(Record::default))?;
        let used = sandboxd_jail::cpu_time(process.pid.cast_unsigned()).ok()?;
        record.note(used, || is_running(&process));
        let why = if held_bytes(&process.status().ok()?) > mib(settings.max_page_mib) as u64 {
            "max_page_mib"
        } else if record.busy_time > Duration::from_secs(settings.spin_seconds.into()) {
            "spin_seconds"
        } else {
            return Some((pid, record));
        };
        tracing::info!("closing a page that is past browser.{why}");
        // It may have ended by itself.
        let _ = kill_process(pid, Signal::KILL);
        None
    };
    all_processes().into_iter().flatten().flatten().filter_map(check).collect()
}

/// Chromium rewrites its command line as one string, so the flag may be part of an argument.
fn is_renderer(process: &Process) -> bool {
    process.cmdline().is_ok_and(|words| words.iter().any(|word| word.contains("--type=renderer")))
}

/// A renderer's memory, without file pages, which all renderers share.
fn held_bytes(status: &Status) -> u64 {
    [status.rssanon, status.rssshmem, status.vmswap].into_iter().flatten().sum::<u64>() << 10
}

/// Whether any of the process's threads is runnable.
fn is_running(process: &Process) -> bool {
    let mut threads = process.tasks().into_iter().flatten().flatten();
    threads.any(|thread| thread.stat().is_ok_and(|stat| stat.state == 'R'))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The highest busy time in ten minutes, for a page that is asleep at every nth sample.
    fn busy_time(every: u32) -> u64 {
        let mut record = Record::default();
        let sample = |sample: u32| {
            record.note(CHECK_INTERVAL * sample, || !sample.is_multiple_of(every));
            record.busy_time
        };
        (1..1200).map(sample).max().unwrap().as_secs()
    }

    #[test]
    fn this_process_is_running_and_holds_memory_but_is_no_renderer() {
        let process = Process::myself().unwrap();
        assert!(is_running(&process) && !is_renderer(&process));
        assert!(held_bytes(&process.status().unwrap()) >= 4096);
        assert!(sandboxd_jail::cpu_time(std::process::id()).is_ok());
    }

    #[test]
    fn a_busy_page_stays_and_one_that_hardly_ever_rests_goes() {
        let limit = Settings::default().spin_seconds.into();
        assert!(busy_time(10) < limit && busy_time(50) > limit);
    }
}
