//! The governor's thread. It has one of its own, so that no load on the daemon can delay it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use sandboxd_admission::{Admission, MemoryState};
use sandboxd_common::{Metrics, SleepSettings, set_gauge};
use sandboxd_jail::{Headroom, MemoryBudget};
use sandboxd_machine::RunState;
use sandboxd_store::TeamId;
use tokio::sync::watch;

use crate::bandwidth::Bandwidth;
use crate::cpu::CpuShares;
use crate::disk::DiskGuard;
use crate::member::{Member, Phase};
use crate::memory::{self, Entry, Host, Plan, Pressure, Reason, State, Step};
use crate::sample::{CPU_WINDOW, Sample};
use crate::sleep::TRIM_BYTES;
use crate::starts::{Start, Starts};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// While that could cost a sandbox a write, a data folder that something else fills is noticed this
/// soon.
const FREE_SPACE_INTERVAL: Duration = Duration::from_millis(20);
/// While any sandbox writes, more space is allocated ahead of it this often.
const WRITING_INTERVAL: Duration = Duration::from_millis(50);
const LIMITS_INTERVAL: Duration = Duration::from_secs(2);
/// No core fills memory faster, and no sandbox its disk.
const BYTES_PER_MILLI: u64 = 2 << 20;
/// On a large host, the reserve is at least one part in this many of the memory.
const RESERVE_SHARE: u64 = 32;
/// The log says that the pressure has fallen only when it has stayed down for this long.
const CALM_TIME: Duration = Duration::from_secs(10);

/// What the thread shares with the rest of the daemon. It ends when this is dropped.
#[derive(Debug, Default)]
pub struct Shared {
    pub joining: Mutex<Vec<Arc<Member>>>,
    pub starts: Mutex<Starts>,
    pub pressure: watch::Sender<Pressure>,
}

#[derive(Debug)]
pub struct Monitor {
    settings: SleepSettings,
    admission: Arc<Admission>,
    metrics: Arc<Metrics>,
    budget: MemoryBudget,
    disk: DiskGuard,
    bandwidth: Option<Bandwidth>,
    cpu: CpuShares,
    cores: usize,
    samples: Vec<Sample>,
    limits_due: Instant,
    /// The highest pressure that the log has told of, and when that last held.
    logged: (Pressure, Instant),
}

impl Monitor {
    pub fn new(
        settings: SleepSettings,
        admission: Arc<Admission>,
        metrics: Arc<Metrics>,
        budget: MemoryBudget,
        disk: DiskGuard,
        bandwidth: Option<Bandwidth>,
    ) -> Self {
        let (cores, now) =
            (std::thread::available_parallelism().map_or(1, usize::from), Instant::now());
        let (cpu, samples, logged) = (CpuShares::new(cores), Vec::new(), (Pressure::None, now));
        Self {
            settings,
            admission,
            metrics,
            budget,
            disk,
            bandwidth,
            cpu,
            cores,
            samples,
            limits_due: now,
            logged,
        }
    }

    pub fn run(mut self, shared: &Weak<Shared>) {
        let (mut interval, mut has_failed) = (CPU_WINDOW, false);
        while let Some(shared) = shared.upgrade() {
            let began = Instant::now();
            match self.look(&shared, interval < CPU_WINDOW) {
                Ok(next) => (interval, has_failed) = (next, false),
                Err(_) if has_failed => {}
                Err(error) => {
                    tracing::error!("measuring the host's memory and disk: {error:#}");
                    has_failed = true;
                }
            }
            drop(shared);
            // With many jails, a look takes long enough to matter itself.
            self.rest(interval.max(began.elapsed() * 2).min(CPU_WINDOW));
        }
    }

    /// Ends early if the thread is unparked, or the data folder is about to be full.
    fn rest(&self, time: Duration) {
        let is_exposed = self.samples.iter().any(Sample::could_lose_writes);
        let (end, step) =
            (Instant::now() + time, if is_exposed { FREE_SPACE_INTERVAL } else { time });
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let (began, step) = (Instant::now(), step.min(left));
            std::thread::park_timeout(step);
            if began.elapsed() < step || (is_exposed && self.disk.needs_ballast()) {
                break;
            }
        }
    }

    /// Measures, decides and acts once. Returns how soon a shortage could arise.
    pub fn look(&mut self, shared: &Shared, is_urgent: bool) -> Result<Duration> {
        let now = Instant::now();
        if now >= self.limits_due {
            self.budget.reread_limits();
            self.limits_due = now + LIMITS_INTERVAL;
        }
        let joining = std::mem::take(&mut *shared.joining.lock());
        self.samples.extend(joining.into_iter().map(Sample::new));
        self.samples.iter_mut().for_each(|sample| sample.update(now, is_urgent));
        self.samples.retain(|sample| sample.state.phase != Phase::Gone);
        let starts = shared.starts.lock().under_way();

        let headroom = self.budget.measure()?;
        let host = self.describe_host(headroom);
        let of_members = self.samples.iter().map(|sample| describe_member(sample, now));
        let entries: Vec<_> =
            of_members.chain(starts.iter().map(|it| describe_start(it, now))).collect();
        let plan = memory::plan(host, &entries);
        self.carry_out(&plan, &starts);
        shared.starts.lock().spare = plan.spare;
        shared
            .pressure
            .send_if_modified(|old| std::mem::replace(old, plan.pressure) != plan.pressure);
        self.report(headroom, host, plan.pressure);

        self.admission.set_cpu_contended(self.cpu.share(&self.samples, now));
        let disk_left = self.disk.check(&mut self.samples, now)?;
        if let Some(bandwidth) = &mut self.bandwidth {
            bandwidth.share(&mut self.samples, now)?;
        }
        let time_to_fill = |bytes: u64| Duration::from_millis(bytes / BYTES_PER_MILLI);
        let memory_left = (host.available - host.reserve / 2).try_into().unwrap_or(0);
        let mut interval = CPU_WINDOW;
        if self.samples.iter().any(|it| it.idle_since.is_none() && it.state.phase != Phase::Asleep)
        {
            interval = interval.min(time_to_fill(memory_left / self.cores as u64));
        }
        if let Some(left) = disk_left {
            interval = interval.min(time_to_fill(left)).min(WRITING_INTERVAL);
        }
        Ok(interval.max(SHORTEST_INTERVAL))
    }

    fn describe_host(&self, headroom: Headroom) -> Host {
        let asked = u64::from(self.admission.limits.memory_reserve_mib) << 20;
        let reserve = asked.max(headroom.total_bytes / RESERVE_SHARE).cast_signed();
        Host {
            // If the jails stall, what they need of the page cache is more than was left for it.
            available: headroom.available_bytes - if headroom.is_stalled { reserve / 2 } else { 0 },
            reserve,
            most_leaving: self.cores.max(2),
            can_swap: self.settings.enabled,
            sleep_after: self.settings.idle(),
        }
    }

    fn carry_out(&self, plan: &Plan, starts: &[Arc<Start>]) {
        for (index, sample) in self.samples.iter().enumerate() {
            let (step, is_frozen) = (plan.steps.get(&index), plan.frozen.contains(&index));
            if step.is_none() && is_frozen == sample.state.is_growing_too_fast {
                continue;
            }
            sample.member.update(|state| {
                state.is_growing_too_fast = is_frozen;
                state.phase = match (state.phase, step) {
                    (Phase::Waiting { since, reason }, Some(Step::Admit)) => {
                        Phase::Arriving { since, reason }
                    }
                    // It may have been pinned since it was looked at.
                    (Phase::Awake { since }, Some(&step)) if state.pins == 0 => {
                        Phase::Leaving { step, awake_since: since }
                    }
                    (phase, _) => phase,
                };
            });
        }
        for (index, start) in (self.samples.len()..).zip(starts) {
            if plan.steps.contains_key(&index) {
                let _ = start.granted.set(());
            }
        }
    }

    fn report(&mut self, headroom: Headroom, host: Host, pressure: Pressure) {
        let swapped_bytes = self.samples.iter().map(|sample| sample.state.swapped_bytes).sum();
        self.admission.set_memory(MemoryState {
            total_bytes: headroom.total_bytes,
            available_bytes: headroom.available_bytes.try_into().unwrap_or(0),
            reserve_bytes: host.reserve.cast_unsigned(),
            swapped_bytes,
        });
        let gauges = &self.metrics.governor;
        gauges.pressure.set(pressure as i64);
        gauges.total_bytes.set(headroom.total_bytes.cast_signed());
        gauges.available_bytes.set(headroom.available_bytes);
        gauges.swapped_bytes.set(swapped_bytes.cast_signed());
        let throttled = self.samples.iter().filter(|sample| sample.throttle.limit.is_some());
        set_gauge(&gauges.disk_throttled, throttled.count());
        for (gauge, state) in [
            (&gauges.asleep, RunState::Asleep),
            (&gauges.waiting_for_memory, RunState::WaitingForMemory),
            (&gauges.waiting_for_disk, RunState::WaitingForDisk),
        ] {
            let in_state = |it: &&Sample| {
                it.state.run_state() == state && !matches!(it.state.phase, Phase::Leaving { .. })
            };
            set_gauge(gauge, self.samples.iter().filter(in_state).count());
        }

        let (pressure, (logged, since)) = (pressure.min(Pressure::High), self.logged);
        if pressure == logged {
            self.logged.1 = Instant::now();
        } else if pressure > logged || since.elapsed() >= CALM_TIME {
            self.logged = (pressure, Instant::now());
            let (available_mib, total_mib) =
                (headroom.available_bytes >> 20, headroom.total_bytes >> 20);
            match pressure {
                Pressure::None => {
                    tracing::info!(available_mib, total_mib, "memory is plentiful again")
                }
                Pressure::Low => tracing::info!(
                    available_mib,
                    total_mib,
                    "memory is low, so idle sandboxes sleep"
                ),
                _ => tracing::warn!(
                    available_mib,
                    total_mib,
                    "memory is short, so starts wait and busy sandboxes take turns"
                ),
            }
        }
    }
}

fn describe_member(sample: &Sample, now: Instant) -> Entry<&TeamId> {
    let (state, resident) = (&sample.state, sample.resident_bytes.cast_signed());
    let need = state.swapped_bytes.cast_signed();
    let state = match state.phase {
        Phase::Awake { since } => State::Awake {
            awake_for: now.saturating_duration_since(since),
            idle_for: sample
                .idle_since
                .filter(|_| sample.member.guest.is_some())
                .map(|since| now - since),
            may_sleep: now >= state.retry_idle_at,
            can_leave: state.pins == 0 && now >= state.retry_any_at,
            can_trim: sample.member.is_vm()
                && sample.resident_bytes > sample.trimmed_bytes + TRIM_BYTES,
        },
        Phase::Leaving { step: Step::Trim, .. } => State::Trimming,
        Phase::Leaving { .. } => State::Leaving,
        Phase::Waiting { since, reason } if !state.waits_for_disk() => {
            State::Waiting { need, waited: now.saturating_duration_since(since), reason }
        }
        Phase::Arriving { .. } => State::Arriving { need: (need - resident).max(0) },
        Phase::Waiting { .. } | Phase::Asleep | Phase::Gone => State::Asleep,
    };
    Entry { team: &sample.member.team, resident, is_growing: sample.is_growing, state }
}

fn describe_start(start: &Start, now: Instant) -> Entry<&TeamId> {
    let (need, waited) = (start.need, now.saturating_duration_since(start.since));
    let state = match start.granted.initialized() {
        true => State::Arriving { need },
        false => State::Waiting { need, waited, reason: Reason::Start },
    };
    Entry { team: &start.team, resident: 0, is_growing: false, state }
}
