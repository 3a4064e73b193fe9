//! Samples CPU, memory and disk. The history stays in the guest, so the daemon polls nothing.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs;
use std::io;
use std::time::Duration;

use guest_protocol::{Meminfo, Sample};
use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const MAX_SAMPLES: usize = 720;

#[derive(Default)]
pub struct Metrics(Mutex<History>);

#[derive(Default)]
struct History {
    samples: VecDeque<Sample>,
    ticks: Ticks,
}

/// Time since boot, over all CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Ticks {
    busy: u64,
    all: u64,
}

impl Metrics {
    pub async fn keep_sampling(&self) -> Infallible {
        loop {
            // A sample that can't be taken leaves a gap. `history` reports why.
            let _ = self.sample();
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// All samples, the last of them from this second.
    pub fn history(&self) -> io::Result<Vec<Sample>> {
        self.sample()?;
        Ok(self.0.lock().samples.iter().cloned().collect())
    }

    pub fn clear(&self) {
        self.0.lock().samples.clear();
    }

    fn sample(&self) -> io::Result<()> {
        let unix_seconds = jiff::Timestamp::now().as_second();
        let mut history = self.0.lock();
        if history.samples.back().is_some_and(|last| last.unix_seconds == unix_seconds) {
            return Ok(());
        }
        let (ticks, cpu_count) = parse_stat(&fs::read_to_string("/proc/stat")?);
        let meminfo = Meminfo::read()?;
        let disk = rustix::fs::statvfs("/")?;

        let before = std::mem::replace(&mut history.ticks, ticks);
        let all = ticks.all.saturating_sub(before.all).max(1);
        let busy = ticks.busy.saturating_sub(before.busy).min(all);
        let mem_total = meminfo.bytes("MemTotal")?;
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        history.samples.push_back(Sample {
            unix_seconds,
            cpu_count,
            cpu_used_pct: (busy * 10_000 / all) as f32 / 100.0,
            mem_total,
            mem_used: mem_total.saturating_sub(meminfo.bytes("MemAvailable")?),
            mem_cache: meminfo.bytes("Cached")?,
            disk_total: disk.f_blocks * disk.f_frsize,
            disk_used: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        });
        Ok(())
    }
}

/// The ticks and the number of CPUs in `/proc/stat`.
fn parse_stat(stat: &str) -> (Ticks, u32) {
    let mut cpus = stat.lines().filter(|line| line.starts_with("cpu"));
    // user, nice, system, idle, iowait, irq, softirq, steal
    let times: Vec<u64> = numbers(cpus.next().unwrap_or_default()).take(8).collect();
    let all: u64 = times.iter().sum();
    let idle: u64 = times.iter().skip(3).take(2).sum();
    (Ticks { busy: all - idle, all }, cpus.map(|_| 1).sum())
}

fn numbers(line: &str) -> impl Iterator<Item = u64> {
    line.split_ascii_whitespace().filter_map(|word| word.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_the_disk_is_not_busy_and_guest_time_is_not_counted_twice() {
        let stat = "cpu  10 1 5 100 20 2 3 4 7 0\ncpu0 1 2\ncpu1 1 2\nintr 5\n";
        assert_eq!(parse_stat(stat), (Ticks { busy: 25, all: 145 }, 2));
    }
}
