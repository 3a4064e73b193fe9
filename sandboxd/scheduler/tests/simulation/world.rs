//! All that outlives a daemon but its data folder: the slots with their fake VMs, the source of
//! chance, and the history of the run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use sandboxd_sandbox::Observation;
use sandboxd_store::now;
use tokio::sync::Notify;

/// What a guest holds. Each write of a client puts a new number in both sets.
#[derive(Clone, Debug, Default)]
pub struct Data {
    pub disk: BTreeSet<u64>,
    pub memory: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Power {
    Running,
    /// Stopped for a snapshot.
    Paused,
    Off,
}

#[derive(Debug)]
pub struct Slot {
    pub sandbox: String,
    pub power: Power,
    pub data: Data,
    /// What the VM's watcher is to find next.
    pub event: Option<Observation>,
    pub changed: Arc<Notify>,
}

/// The faults of one seed. Some seeds lack each, so that stricter checks hold for those.
#[derive(Clone, Copy, Debug)]
pub struct Faults {
    pub vms: bool,
    pub database: bool,
    /// Whether a write that fails may have been made, as on PostgreSQL.
    pub unsure_writes: bool,
}

#[derive(Debug)]
pub struct World {
    pub faults: Faults,
    /// By their leases, which are counted up.
    pub slots: Mutex<BTreeMap<u32, Slot>>,
    /// What each snapshot holds, by its id. Its real files are empty.
    pub snapshots: Mutex<HashMap<String, Data>>,
    /// The sandboxes that have had a reason to lose their memory.
    pub may_lack_memory: Mutex<BTreeSet<String>>,
    rng: Mutex<fastrand::Rng>,
    serial: Mutex<u32>,
    has_faults: AtomicBool,
    is_disk_full: AtomicBool,
    is_process_dying: AtomicBool,
    history: Mutex<Vec<(&'static str, String)>>,
    violations: Mutex<Vec<String>>,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let database = rng.bool();
        let faults = Faults { vms: rng.bool(), database, unsure_writes: database && rng.bool() };
        Arc::new(Self {
            faults,
            slots: Mutex::default(),
            snapshots: Mutex::default(),
            may_lack_memory: Mutex::default(),
            rng: rng.into(),
            serial: 0.into(),
            has_faults: false.into(),
            is_disk_full: false.into(),
            is_process_dying: false.into(),
            history: Mutex::default(),
            violations: Mutex::default(),
        })
    }

    pub fn random(&self, range: Range<u32>) -> u32 {
        self.rng.lock().u32(range)
    }

    pub fn chance(&self, percent: u32) -> bool {
        self.random(0..100) < percent
    }

    pub fn pick<T>(&self, mut items: Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(self.rng.lock().usize(..items.len())))
    }

    pub fn delay(&self, most_millis: u32) -> Duration {
        Duration::from_millis(self.random(1..most_millis + 1).into())
    }

    pub fn next_serial(&self) -> u32 {
        let mut serial = self.serial.lock();
        *serial += 1;
        *serial
    }

    pub fn allow_faults(&self, allowed: bool) {
        self.has_faults.store(allowed, SeqCst);
    }

    /// Whether a step fails now, if this seed `has` faults of its kind.
    pub fn fails(&self, has: bool, percent: u32) -> bool {
        has && self.has_faults.load(SeqCst) && self.chance(percent)
    }

    pub fn fill_disk(&self, is_full: bool) {
        self.is_disk_full.store(is_full, SeqCst);
    }

    pub fn is_disk_full(&self) -> bool {
        self.is_disk_full.load(SeqCst) && self.has_faults.load(SeqCst)
    }

    pub fn cut_power(&self) {
        for slot in self.slots.lock().values_mut() {
            slot.power = Power::Off;
            self.may_lack_memory.lock().insert(slot.sandbox.clone());
        }
    }

    /// A process that dies runs no destructors, so the fake VMs ignore theirs meanwhile.
    pub fn while_process_dies(&self, die: impl FnOnce()) {
        self.is_process_dying.store(true, SeqCst);
        die();
        self.is_process_dying.store(false, SeqCst);
    }

    pub fn is_process_dying(&self) -> bool {
        self.is_process_dying.load(SeqCst)
    }

    /// Requires that `work` ends within an hour, which takes no real time.
    pub async fn in_time<T>(&self, what: &str, work: impl Future<Output = T>) -> Option<T> {
        let done = tokio::time::timeout(Duration::from_secs(3600), work).await.ok();
        self.require(done.is_some(), || format!("{what} never ended"));
        done
    }

    pub fn note(&self, what: &'static str, details: impl Display) {
        let line = format!("{:8.3} {what} {details}", now().as_duration().as_secs_f64());
        self.history.lock().push((what, line));
    }

    pub fn require(&self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violations.lock().push(violation());
        }
    }

    pub fn history(&self) -> String {
        let lines: Vec<_> = self.history.lock().iter().map(|(_, line)| line.clone()).collect();
        format!("{:?}\n{}", self.faults, lines.join("\n"))
    }

    pub fn counts(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = BTreeMap::new();
        self.history.lock().iter().for_each(|(what, _)| *counts.entry(*what).or_default() += 1);
        counts
    }

    pub fn violations(&self) -> Vec<String> {
        self.violations.lock().clone()
    }
}
