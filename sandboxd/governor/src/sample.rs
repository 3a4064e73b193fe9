//! What the governor's thread has measured of one jail.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sandboxd_jail::Transfers;
use sandboxd_machine::RunState;
use sandboxd_runtime::DiskKind;

use crate::disk_watch::DiskWatch;
use crate::member::{Member, Phase, State};

/// The use of the CPU is judged over this long.
pub const CPU_WINDOW: Duration = Duration::from_millis(250);
/// A jail is idle while it uses less.
const IDLE_MILLICORES: u64 = 50;
/// An idle VMM uses less. A busy jail gets more, even among hundreds.
const RUNNING_MILLICORES: u64 = 5;
/// A jail can't have grown much with less CPU time, so its memory and disk needn't be read again.
const LEAST_CPU: Duration = Duration::from_millis(2);
/// They are read this often even so, since the kernel writes its cache out by itself.
const REREAD_INTERVAL: Duration = Duration::from_secs(5);
/// After its disk has grown, a jail is watched closely for this long. The kernel does most of a
/// container's writing, so its own CPU time says little about that.
const STAYS_WRITING: Duration = Duration::from_secs(1);
const GROWTH_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Sample {
    pub member: Arc<Member>,
    pub state: State,
    pub resident_bytes: u64,
    /// Its disk's file, and what the kernel has yet to write there.
    pub disk_bytes: u64,
    pub dirty_bytes: u64,
    /// What is allocated past the end of that file.
    pub runway_bytes: u64,
    pub is_growing: bool,
    pub idle_since: Option<Instant>,
    /// Its use of the CPU in the last window.
    pub millicores: u64,
    /// When it last did any work to speak of.
    pub ran_at: Instant,
    /// What it held after it last gave up its free pages, or the least since.
    pub trimmed_bytes: u64,
    pub disk: DiskWatch,
    /// When its disk was last seen to grow.
    wrote_at: Option<Instant>,
    pub throttle: Throttle,
    window: (Instant, Duration),
    read: Option<(Instant, Duration)>,
    grew: (Instant, u64),
}

/// What a jail has read and written on a congested disk, and how fast it may.
#[derive(Debug, Default)]
pub struct Throttle {
    pub counted: Option<Transfers>,
    pub limit: Option<u64>,
}

impl Sample {
    pub fn new(member: Arc<Member>) -> Self {
        let now = Instant::now();
        Self {
            state: member.state(),
            window: (now, member.jail.cpu_time()),
            member,
            resident_bytes: 0,
            disk_bytes: 0,
            dirty_bytes: 0,
            runway_bytes: 0,
            is_growing: false,
            idle_since: None,
            millicores: 0,
            ran_at: now,
            trimmed_bytes: 0,
            disk: DiskWatch::default(),
            wrote_at: None,
            throttle: Throttle::default(),
            read: None,
            grew: (now, 0),
        }
    }

    /// Unless `is_urgent`, the jail is looked at only once in a [`CPU_WINDOW`].
    pub fn update(&mut self, now: Instant, is_urgent: bool) {
        let before = std::mem::replace(&mut self.state, self.member.state());
        let has_changed = before.phase != self.state.phase || self.read.is_none();
        let is_away = matches!(self.state.phase, Phase::Asleep | Phase::Waiting { .. });
        let is_due = now >= self.window.0 + CPU_WINDOW;
        if !has_changed && (is_away || !(is_due || is_urgent)) {
            return;
        }
        let cpu = self.member.jail.cpu_time();
        // A frozen jail uses no CPU, whatever it has to do.
        if [before, self.state].iter().any(|state| state.run_state() != RunState::Awake) {
            (self.window, self.idle_since, self.millicores) = ((now, cpu), None, 0);
        } else if is_due {
            let (began, cpu_before) = std::mem::replace(&mut self.window, (now, cpu));
            let used = cpu.saturating_sub(cpu_before).as_micros() / (now - began).as_millis();
            self.millicores = used.try_into().unwrap_or(0);
            let is_idle = self.millicores < IDLE_MILLICORES;
            self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(began));
        }
        if self.idle_since.is_none() || self.millicores >= RUNNING_MILLICORES {
            self.ran_at = now;
        }
        let is_stale = |(at, used)| now >= at + REREAD_INTERVAL || cpu >= used + LEAST_CPU;
        let must_read = has_changed || self.state.is_swapped || self.is_writing(now);
        if must_read || self.read.is_some_and(is_stale) {
            let before = self.read.replace((now, cpu)).map(|_| self.disk_bytes);
            self.read_sizes();
            if before.is_some_and(|before| self.disk_bytes > before) {
                self.wrote_at = Some(now);
            }
        }
        if matches!(before.phase, Phase::Leaving { .. }) && has_changed {
            self.trimmed_bytes = u64::MAX;
        }
        if !is_away {
            self.trimmed_bytes = self.trimmed_bytes.min(self.resident_bytes);
        }
        self.judge_growth(now, has_changed);
    }

    pub fn is_writing(&self, now: Instant) -> bool {
        self.wrote_at.is_some_and(|at| now < at + STAYS_WRITING)
    }

    /// Whether a write that finds the data folder full would fail, and not wait.
    pub fn could_lose_writes(&self) -> bool {
        self.member.guest.as_ref().is_some_and(|guest| guest.disk.kind != DiskKind::Waiting)
    }

    fn read_sizes(&mut self) {
        (self.resident_bytes, self.dirty_bytes) = self.member.jail.held_and_dirty_bytes();
        if let Some(guest) = &self.member.guest {
            let (written, allocated) = guest.disk.written_and_allocated_bytes();
            (self.disk_bytes, self.runway_bytes) =
                (written + self.dirty_bytes, allocated - written);
        }
    }

    /// A jail that is frozen for its growth would go on growing.
    fn judge_growth(&mut self, now: Instant, has_changed: bool) {
        let (since, bytes) = self.grew;
        if self.state.is_swapped || has_changed {
            (self.is_growing, self.grew) = (false, (now, self.resident_bytes));
        } else if self.resident_bytes > bytes + GROWTH_BYTES {
            (self.is_growing, self.grew) = (true, (now, self.resident_bytes));
        } else if now >= since + CPU_WINDOW && !self.state.is_growing_too_fast {
            self.is_growing = false;
            self.grew = (now, bytes.min(self.resident_bytes));
        }
    }
}

impl Drop for Sample {
    /// A process can't end while its writes are held back.
    fn drop(&mut self) {
        if self.throttle.limit.is_some() {
            self.member.jail.lift_disk_limits();
        }
    }
}
