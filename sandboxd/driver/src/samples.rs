//! Measures running VMs from the host, and records that when each one goes. A guest's own samples
//! go with it, and asking for them would keep it from sleeping.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use guest_protocol::{SAMPLE_INTERVAL, Sample};
use parking_lot::Mutex;
use sandboxd_events::{Recorder, kind};
use sandboxd_jail::Meter;
use sandboxd_machine::{Link, Machine, RunState};
use sandboxd_runtime::DiskFile;
use sandboxd_store::{Event, SandboxRecord, TeamId, now};
use serde_json::json;

/// With more, every other one is dropped, and they are taken half as often.
const MAX_SAMPLES: usize = 64;

#[derive(Debug)]
pub struct Sampler {
    events: Arc<Recorder>,
    vms: Mutex<HashMap<u64, Arc<Mutex<History>>>>,
    next: AtomicU64,
}

#[derive(Debug)]
struct History {
    meter: Meter,
    link: Link,
    disk: DiskFile,
    /// Its size, and no use.
    blank: Sample,
    samples: Vec<Sample>,
    interval: Duration,
    last: (Instant, Option<Duration>),
}

/// A VM is measured for as long as this is held, which must end before its slot is reused.
#[derive(Debug)]
pub struct Sampled {
    sampler: Arc<Sampler>,
    number: u64,
    team: TeamId,
    id: String,
}

impl Sampler {
    pub fn new(events: Arc<Recorder>) -> Arc<Self> {
        Arc::new(Self { events, vms: Mutex::default(), next: 0.into() })
    }

    pub(crate) fn add(self: &Arc<Self>, machine: &Machine, record: &SandboxRecord) -> Sampled {
        let blank = Sample {
            cpu_count: record.cpus,
            mem_total: u64::from(record.memory_mib) << 20,
            disk_total: u64::from(record.disk_mib) << 20,
            ..Sample::default()
        };
        let meter = machine.vm.jailed.meter();
        let history = History {
            link: machine.link.clone(),
            disk: machine.vm.disk(),
            blank,
            samples: Vec::new(),
            interval: SAMPLE_INTERVAL / 2,
            last: (Instant::now(), meter.cpu_time().ok()),
            meter,
        };
        let number = self.next.fetch_add(1, Ordering::Relaxed);
        self.vms.lock().insert(number, Arc::new(history.into()));
        Sampled { sampler: self.clone(), number, team: record.team.clone(), id: record.id.clone() }
    }

    /// It never returns.
    pub async fn keep_sampling(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let vms = Vec::from_iter(self.vms.lock().values().cloned());
            let _ =
                tokio::task::spawn_blocking(move || vms.iter().for_each(|it| it.lock().sample()))
                    .await;
        }
    }
}

impl History {
    fn sample(&mut self) {
        let (since, before) = self.last;
        if since.elapsed() < self.interval || self.link.run_state() != RunState::Awake {
            return;
        }
        self.last = (Instant::now(), self.meter.cpu_time().ok());
        let Some(used) = self.last.1.zip(before).map(|(now, before)| now.saturating_sub(before))
        else {
            return;
        };
        let share = used.div_duration_f32(since.elapsed() * self.blank.cpu_count);
        if self.samples.len() == MAX_SAMPLES {
            self.samples = self.samples.iter().step_by(2).cloned().collect();
            self.interval *= 2;
        }
        self.samples.push(Sample {
            unix_seconds: now().as_second(),
            cpu_used_pct: (share * 100.0).min(100.0),
            mem_used: self.meter.held_bytes().min(self.blank.mem_total),
            disk_used: self.disk.bytes().min(self.blank.disk_total),
            ..self.blank
        });
    }
}

impl Drop for Sampled {
    fn drop(&mut self) {
        let history = self.sampler.vms.lock().remove(&self.number);
        let samples = history.map(|it| std::mem::take(&mut it.lock().samples)).unwrap_or_default();
        if !samples.is_empty() {
            let data = json!({"samples": samples});
            self.sampler.events.add(Event::new(&self.team, &self.id, kind::SAMPLES, data));
        }
    }
}
