//! What `/metrics` reports. None of it names a team or a sandbox.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, &'static str); N];

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    phases: Family<Labels<2>, Histogram, fn() -> Histogram>,
    saves: Family<Labels<1>, Histogram, fn() -> Histogram>,
    refused: Family<Labels<1>, Counter>,
    fullest_quota: Family<Labels<1>, Gauge<f64, AtomicU64>>,
    teams_at_quota: Family<Labels<1>, Gauge>,
    pub load: Gauge<f64, AtomicU64>,
    pub queued_starts: Gauge,
    pub queued_saves: Gauge,
    closed: Family<Labels<1>, Counter>,
    ended: Family<Labels<1>, Counter>,
    lost: Family<Labels<1>, Counter>,
    pub sandboxes: Gauge,
    pub paused: Gauge,
    pub standbys: Gauge,
    pub connections: Gauge,
    pub buffered_bytes: Gauge,
    pub browsers: Gauge,
    pub browser_agents: Gauge,
    pub ready_slots: Gauge,
    pub slots: Gauge,
    pub slots_built: Gauge,
    pub governor: GovernorMetrics,
}

#[derive(Debug)]
pub struct GovernorMetrics {
    pub pressure: Gauge,
    pub total_bytes: Gauge,
    pub available_bytes: Gauge,
    pub swapped_bytes: Gauge,
    pub asleep: Gauge,
    pub waiting_for_memory: Gauge,
    pub waiting_for_disk: Gauge,
    pub disk_throttled: Gauge,
    sleeps: Family<Labels<1>, Counter>,
    wakes: Family<Labels<1>, Histogram, fn() -> Histogram>,
}

impl GovernorMetrics {
    fn register(registry: &mut Registry) -> Self {
        let sleeps = Family::default();
        registry.register("sleeps", "Times that a jail's memory was swapped out", sleeps.clone());
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let wakes = Family::new_with_constructor(histogram);
        registry.register("wake_seconds", "From the need to run until running", wakes.clone());
        let mut gauge = |name, help| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        };
        Self {
            pressure: gauge("memory_pressure", "0 is none, 1 low, 2 high and 3 critical"),
            total_bytes: gauge("memory_total_bytes", "The host's memory, or the cgroup's limit"),
            available_bytes: gauge("memory_available_bytes", "What is left of that"),
            swapped_bytes: gauge("swapped_bytes", "The memory that lies on disk"),
            asleep: gauge("asleep", "Sandboxes that sleep"),
            waiting_for_memory: gauge("waiting_for_memory", "Jails that wait for their turn"),
            waiting_for_disk: gauge("waiting_for_disk", "Sandboxes that wait for disk space"),
            disk_throttled: gauge("disk_throttled", "Jails that are held to a share of the disk"),
            sleeps,
            wakes,
        }
    }

    pub fn slept(&self, cause: &'static str) {
        self.sleeps.get_or_create(&[("cause", cause)]).inc();
    }

    pub fn woke(&self, cause: &'static str, took: Duration) {
        self.wakes.get_or_create(&[("cause", cause)]).observe(took.as_secs_f64());
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("sandboxd");
        let mut gauge = |name, help| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        };
        let sandboxes = gauge("sandboxes", "Running sandboxes");
        let paused =
            gauge("paused", "Paused sandboxes, with those that were paused for being idle");
        let standbys = gauge("standbys", "Clones that wait to be handed out");
        let queued_starts = gauge("queued_starts", "Starts that wait for their turn");
        let queued_saves = gauge("queued_saves", "Saves that wait for their turn");
        let connections = gauge("connections", "Open connections from clients");
        let buffered_bytes = gauge("buffered_bytes", "The memory that those connections hold");
        let browsers = gauge("browsers", "Running browsers");
        let browser_agents = gauge("browser_agents", "Sandboxes that have a session in a browser");
        let ready_slots = gauge("ready_slots", "Clean slots that wait for a VMM");
        let slots = gauge("slots", "Slots in any state");
        let slots_built = gauge("slots_built", "Slots built since the start, as opposed to reused");

        let histogram: fn() -> Histogram =
            || Histogram::new(exponential_buckets(0.000_25, 2.0, 18));
        let (phases, refused, ended) =
            (Family::new_with_constructor(histogram), Family::default(), Family::default());
        registry.register("start_seconds", "The time of each phase of a start", phases.clone());
        let saves = Family::new_with_constructor(histogram);
        registry.register("save_seconds", "The time of each phase of a snapshot", saves.clone());
        let (fullest_quota, teams_at_quota) = (Family::default(), Family::default());
        let help = "The largest part of a quota that any team uses";
        registry.register("fullest_quota_ratio", help, fullest_quota.clone());
        registry.register("teams_at_quota", "Teams that use all of it", teams_at_quota.clone());
        registry.register("refused", "Requests that a limit refused", refused.clone());
        let load = Gauge::default();
        registry.register("load_ratio", "How full the node is, by its nearest limit", load.clone());
        let closed = Family::default();
        registry.register("closed", "Connections that a limit closed", closed.clone());
        let lost = Family::default();
        registry.register(
            "lost",
            "VMs that were lost, or that their guests shut down",
            lost.clone(),
        );
        registry.register("ended", "Sandboxes that have ended", ended.clone());
        Self {
            governor: GovernorMetrics::register(&mut registry),
            registry,
            phases,
            saves,
            paused,
            refused,
            fullest_quota,
            teams_at_quota,
            load,
            queued_starts,
            queued_saves,
            closed,
            ended,
            lost,
            sandboxes,
            standbys,
            connections,
            buffered_bytes,
            browsers,
            browser_agents,
            ready_slots,
            slots,
            slots_built,
        }
    }
}

impl Metrics {
    pub fn started(&self, kind: &'static str, watch: &Stopwatch) {
        for (phase, seconds) in watch.phases() {
            self.phases.get_or_create(&[("kind", kind), ("phase", phase)]).observe(seconds);
        }
    }

    pub fn saved(&self, watch: &Stopwatch) {
        for (phase, seconds) in watch.phases() {
            self.saves.get_or_create(&[("phase", phase)]).observe(seconds);
        }
    }

    pub fn refused(&self, limit: &'static str) {
        self.refused.get_or_create(&[("limit", limit)]).inc();
    }

    /// `shares` has the part of that quota which each team uses.
    pub fn quota_shares(&self, quota: &'static str, shares: &[f64]) {
        let (labels, full) = ([("quota", quota)], shares.iter().filter(|it| **it >= 1.0).count());
        self.fullest_quota.get_or_create(&labels).set(shares.iter().copied().fold(0.0, f64::max));
        set_gauge(&self.teams_at_quota.get_or_create(&labels), full);
    }

    pub fn closed(&self, limit: &'static str) {
        self.closed.get_or_create(&[("limit", limit)]).inc();
    }

    pub fn ended(&self, cause: &'static str) {
        self.ended.get_or_create(&[("cause", cause)]).inc();
    }

    pub fn lost(&self, cause: &'static str) {
        self.lost.get_or_create(&[("cause", cause)]).inc();
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}

pub fn set_gauge(gauge: &Gauge, count: usize) {
    gauge.set(count.try_into().unwrap_or(i64::MAX));
}

/// Times the phases of one start or snapshot.
#[derive(Debug)]
pub struct Stopwatch {
    last: Instant,
    laps: Vec<(&'static str, f64)>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last: Instant::now(), laps: Vec::new() }
    }

    pub fn lap(&mut self, phase: &'static str) {
        let now = Instant::now();
        self.laps.push((phase, (now - self.last).as_secs_f64()));
        self.last = now;
    }

    fn phases(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.laps.iter().copied().chain([("total", self.laps.iter().map(|lap| lap.1).sum())])
    }

    pub fn millis(&self) -> f64 {
        (self.laps.iter().map(|lap| lap.1).sum::<f64>() * 10_000.0).round() / 10.0
    }
}
