//! Finds when a container must run again. A VM's agent reads that from its own kernel, but the
//! host's list of timers doesn't say whose each one is.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use guest_protocol::Timer;
use sandboxd_sys::cgroup::stat_fields;

use crate::freezer::Freezer;
use crate::inject::Injector;

/// For this long a container must not run at all.
const QUIET_TIME: Duration = Duration::from_millis(30);
/// How long its threads get to go back to their waits.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(500);
/// Each costs an injected call.
const MAX_POSIX_TIMERS: usize = 64;

/// When a process must run again. This keeps the earliest of the times that it is told.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deadline(pub Option<Instant>);

impl Deadline {
    fn at_most(&mut self, since: Instant, left: Duration) {
        self.0 = self.0.into_iter().chain(since.checked_add(left)).min();
    }

    pub fn expire(&mut self) {
        self.at_most(Instant::now(), Duration::ZERO);
    }

    /// Freezes a container, and finds the timeouts of its threads' waits. Returns `None`, and
    /// leaves it running, if it is not quiet.
    ///
    /// Freezing interrupts each wait, which cancels its timer, and thawing sets that anew. So the
    /// container's timers are among those that appear at a thaw, stand unchanged, and vanish at the
    /// next freeze. Another process's timer is seldom among them, and can only end the sleep early.
    pub fn of_waits(freezer: &Freezer) -> Result<Option<Self>> {
        let ids =
            || Timer::list().map(|all| all.into_iter().map(|it| it.id).collect::<HashSet<_>>());
        if !freezer.threads()?.into_iter().all(is_waiting) {
            return Ok(None);
        }
        freezer.freeze()?;
        let of_others = ids()?;
        freezer.set(false)?;
        let give_up_at = Instant::now() + SETTLE_TIMEOUT;
        while !freezer.threads()?.into_iter().all(is_waiting) && Instant::now() < give_up_at {
            std::thread::sleep(Duration::from_millis(1));
        }
        let used = freezer.cpu_time()?;
        let earlier = &ids()? - &of_others;
        std::thread::sleep(QUIET_TIME);
        let (listed_at, before) = (Instant::now(), Timer::list()?);
        // This must come second. A timer that has just ended is in no list, and its thread may
        // still wait for the CPU.
        let is_waiting = freezer.threads()?.into_iter().all(is_waiting);
        if !is_waiting || freezer.cpu_time()? != used {
            return Ok(None);
        }
        freezer.freeze()?;
        let (after, mut deadline) = (ids()?, Self::default());
        for timer in before.iter().filter(|timer| timer.ends_a_wait()) {
            if earlier.contains(&timer.id) && !after.contains(&timer.id) {
                deadline.at_most(listed_at, timer.left);
            }
        }
        Ok(Some(deadline))
    }

    /// Adds a process's timer descriptors.
    pub fn add_timerfds(&mut self, thread: u32) -> Result<()> {
        for entry in fs::read_dir(format!("/proc/{thread}/fd"))? {
            let entry = entry?;
            if fs::read_link(entry.path())?.as_os_str() != "anon_inode:[timerfd]" {
                continue;
            }
            let path = format!("/proc/{thread}/fdinfo/{}", entry.file_name().display());
            let (now, info) = (Instant::now(), fs::read_to_string(path)?);
            let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
            let left = field("it_value: (").and_then(|pair| {
                let (seconds, nanos) = pair.strip_suffix(')')?.split_once(", ")?;
                Some(Duration::new(seconds.parse().ok()?, nanos.parse().ok()?))
            });
            match left {
                _ if field("ticks: ") != Some("0") => self.expire(),
                Some(Duration::ZERO) => {}
                left => self.at_most(now, left.unwrap_or_default()),
            }
        }
        Ok(())
    }

    /// Adds the timers that send a process a signal, which only the process itself can ask for.
    pub fn add_alarms(&mut self, thread: u32, injector: &Injector, memory: &File) -> Result<()> {
        let listed = fs::read_to_string(format!("/proc/{thread}/timers"))?;
        let ids = listed.lines().filter_map(|line| line.strip_prefix("ID: ")?.parse().ok());
        let mut calls = vec![(libc::SYS_getitimer, libc::ITIMER_REAL.cast_unsigned().into(), 1000)];
        calls.extend(ids.map(|id: u64| (libc::SYS_timer_gettime, id, 1)));
        ensure!(calls.len() <= MAX_POSIX_TIMERS, "it has too many timers");

        // Both calls write an interval and then the time left, each as seconds and a fraction.
        let (scratch, mut original) = (injector.stack_pointer(), [0; 32]);
        memory.read_exact_at(&mut original, scratch)?;
        for (call, id, nanos_per_unit) in calls {
            let (now, mut answer) = (Instant::now(), [[0; 8]; 4]);
            let result = injector.call(call, [id, scratch, 0]);
            let read = memory.read_exact_at(answer.as_flattened_mut(), scratch);
            memory.write_all_at(&original, scratch).and(read)?;
            ensure!(result? == 0, "it did not tell its timer");
            let [_, _, seconds, fraction] = answer.map(u64::from_ne_bytes);
            let nanos = Duration::from_nanos(fraction.saturating_mul(nanos_per_unit));
            match Duration::from_secs(seconds).saturating_add(nanos) {
                Duration::ZERO => {}
                left => self.at_most(now, left),
            }
        }
        Ok(())
    }
}

/// Whether a thread waits for an event, and not for the CPU or the disk.
fn is_waiting(thread: u32) -> bool {
    stat_fields(thread).first().is_some_and(|state| state == "S" || state == "T")
}
