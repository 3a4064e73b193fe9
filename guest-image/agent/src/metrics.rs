//! Samples CPU, memory and disk. The history stays in the guest, so the daemon polls nothing.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fs;
use std::io;

use guest_protocol::container::{MEMORY_STAT, Size};
use guest_protocol::{Meminfo, SAMPLE_INTERVAL, SAMPLE_OFFSET, Sample};
use parking_lot::Mutex;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::io::Interest;

use crate::reactor;

/// An hour's worth.
const MAX_SAMPLES: usize = 720;

pub struct Metrics {
    history: Mutex<History>,
    /// With none, `/proc` tells of this guest.
    container: Option<Size>,
}

struct Reading {
    ticks: Ticks,
    cpu_count: u32,
    mem_total: u64,
    mem_used: u64,
    mem_cache: u64,
}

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
    pub fn new(container: Option<Size>) -> Self {
        Self { history: Mutex::default(), container }
    }

    /// It has a timer of its own, which the host knows to be no reason to wake the guest.
    pub async fn keep_sampling(&self) -> anyhow::Result<Infallible> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let times = Itimerspec {
            it_value: SAMPLE_OFFSET.try_into()?,
            it_interval: SAMPLE_INTERVAL.try_into()?,
        };
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &times)?;
        let timer = reactor::register(timer)?;
        loop {
            timer.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 8])?)).await?;
            // A sample that can't be taken leaves a gap. `history` reports why.
            let _ = self.sample();
        }
    }

    /// All samples, the last of them from this second.
    pub fn history(&self) -> io::Result<Vec<Sample>> {
        self.sample()?;
        Ok(self.history.lock().samples.iter().cloned().collect())
    }

    pub fn clear(&self) {
        self.history.lock().samples.clear();
    }

    fn sample(&self) -> io::Result<()> {
        let unix_seconds = jiff::Timestamp::now().as_second();
        let mut history = self.history.lock();
        if history.samples.back().is_some_and(|last| last.unix_seconds == unix_seconds) {
            return Ok(());
        }
        let Reading { ticks, cpu_count, mem_total, mem_used, mem_cache } =
            self.container.map_or_else(read_machine, read_container)?;
        let disk = rustix::fs::statvfs("/")?;

        let before = std::mem::replace(&mut history.ticks, ticks);
        let all = ticks.all.saturating_sub(before.all).max(1);
        let busy = ticks.busy.saturating_sub(before.busy).min(all);
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        history.samples.push_back(Sample {
            unix_seconds,
            cpu_count,
            cpu_used_pct: (busy * 10_000 / all) as f32 / 100.0,
            mem_total,
            mem_used,
            mem_cache,
            disk_total: disk.f_blocks * disk.f_frsize,
            disk_used: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        });
        Ok(())
    }
}

fn read_machine() -> io::Result<Reading> {
    let (ticks, cpu_count) = parse_stat(&fs::read_to_string("/proc/stat")?);
    let meminfo = Meminfo::read()?;
    let mem_total = meminfo.bytes("MemTotal")?;
    let mem_used = mem_total.saturating_sub(meminfo.bytes("MemAvailable")?);
    Ok(Reading { ticks, cpu_count, mem_total, mem_used, mem_cache: meminfo.bytes("Cached")? })
}

fn read_container(size: Size) -> io::Result<Reading> {
    let sum = |text: &str, names: &[&str]| -> u64 {
        let counts = text.lines().filter_map(|line| line.split_once(' '));
        counts.filter(|(name, _)| names.contains(name)).flat_map(|(_, count)| numbers(count)).sum()
    };
    let (cpu, memory) =
        (fs::read_to_string("/sys/fs/cgroup/cpu.stat")?, fs::read_to_string(MEMORY_STAT)?);
    let now = clock_gettime(ClockId::Monotonic);
    let micros = (now.tv_sec * 1_000_000 + now.tv_nsec / 1000).cast_unsigned();
    Ok(Reading {
        ticks: Ticks { busy: sum(&cpu, &["usage_usec"]), all: micros * u64::from(size.cpus) },
        cpu_count: size.cpus,
        mem_total: size.memory_bytes,
        // Two of these have one name in each version of cgroups.
        mem_used: sum(&memory, &["anon", "rss", "shmem"]).min(size.memory_bytes),
        mem_cache: sum(&memory, &["file", "cache"]),
    })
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
