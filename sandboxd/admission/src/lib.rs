//! Enforces the operator's `[limits]` and teams' quotas: how many sandboxes may run, how much a
//! team may store, and how much memory and disk must stay free. A limit refuses at once. Only a
//! burst of starts or saves waits, in queues that serve teams in turn.

mod claims;
mod disk_usage;
mod fair_queue;
mod ledger;
mod measure;
mod memory;
mod quotas;
mod refresh;
mod report;
mod saves;
mod space;
mod storage;
mod turns;
mod variants;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use guest_protocol::Meminfo;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use sandboxd_common::{Error, Limits, Membership, Metrics, Result, Tasks, seconds};
use sandboxd_store::{Claim, Quota, Running, SandboxRecord, Store, TeamId, now};
use tokio::time::Instant;

use self::claims::{Claims, HeldClaim};
pub use self::disk_usage::DiskUsage;
pub use self::ledger::Size;
use self::ledger::{Capacity, Full, Ledger};
pub use self::measure::Folders;
pub use self::memory::MemoryState;
use self::quotas::OwnQuotas;
pub use self::report::QuotaUse;
pub use self::saves::SaveTurn;
use self::storage::Storage;
pub use self::storage::StorageClaim;
pub use self::turns::Turn;
use self::turns::Turns;
pub use self::variants::VariantClaim;
use self::variants::VariantClaims;

#[derive(Debug)]
pub struct Admission {
    pub limits: Limits,
    is_cpu_contended: AtomicBool,
    /// A folder on the file system of the sandboxes' disks.
    disks: PathBuf,
    ledger: Arc<Mutex<Ledger>>,
    storage: Arc<Storage>,
    memory: Mutex<MemoryState>,
    own_quotas: OwnQuotas,
    claims: Arc<Claims>,
    variant_claims: VariantClaims,
    starting: Turns,
    saving: Turns,
    gauges_due: Mutex<Instant>,
    store: Store,
    membership: Arc<dyn Membership>,
    metrics: Arc<Metrics>,
    tasks: Tasks,
}

/// A sandbox's share of the limits, given back when dropped.
#[derive(Debug)]
pub struct Reservation {
    ledger: Arc<Mutex<Ledger>>,
    team: TeamId,
    size: Size,
    claim: Option<HeldClaim>,
}

impl Reservation {
    /// Says that the sandbox's row now shows it as running.
    pub fn mark_recorded(&mut self) {
        self.claim.take().iter_mut().for_each(|claim| claim.is_recorded = true);
    }

    pub fn size(&self) -> Size {
        self.size
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ledger.lock().remove(&self.team, self.size);
    }
}

impl From<&SandboxRecord> for Size {
    fn from(record: &SandboxRecord) -> Self {
        Self { cpus: record.cpus, memory_mib: record.memory_mib }
    }
}

impl Admission {
    /// Teams have only the default quotas until [`Self::start`].
    pub fn new(
        limits: Limits,
        disks: PathBuf,
        store: Store,
        membership: Arc<dyn Membership>,
        metrics: Arc<Metrics>,
        tasks: Tasks,
    ) -> Result<Self> {
        let host = Meminfo::read().context("reading the host's memory")?;
        let bytes = |key| host.bytes(key).context("reading the host's memory");
        let (total_bytes, available_bytes) = (bytes("MemTotal")?, bytes("MemAvailable")?);
        let capacity = Capacity { sandboxes: limits.sandboxes, memory_mib: total_bytes >> 20 };
        let storage = Storage::default();
        storage.space.lock().reserve = u64::from(limits.disk_reserve_mib) << 20;
        Ok(Self {
            ledger: Arc::new(Ledger::new(capacity).into()),
            storage: storage.into(),
            memory: MemoryState { total_bytes, available_bytes, ..MemoryState::default() }.into(),
            own_quotas: OwnQuotas::default(),
            claims: Claims::new(),
            variant_claims: VariantClaims::default(),
            starting: Turns::new(limits.concurrent_starts.get(), limits.queued_starts),
            saving: Turns::new(limits.concurrent_starts.get(), usize::MAX),
            gauges_due: Instant::now().into(),
            limits,
            is_cpu_contended: false.into(),
            disks,
            store,
            membership,
            metrics,
            tasks,
        })
    }

    /// Reserves room for a sandbox that is about to be created.
    pub async fn admit_new(&self, team: &TeamId, id: &str, size: Size) -> Result<Reservation> {
        self.check_storage_for_sandbox(team, self.free_disk_bytes()?)?;
        self.admit(team, Some(id), size).await
    }

    /// Reserves room for a VM, whatever its team stores. `id` is the sandbox that will run in it.
    pub async fn admit(&self, team: &TeamId, id: Option<&str>, size: Size) -> Result<Reservation> {
        self.refuse_while_draining()?;
        self.claim(self.reserve_here(team, size, None)?, id).await
    }

    /// Reserves room for a sandbox in another size, as if `old` had been dropped already.
    pub async fn admit_instead(
        &self,
        old: &Reservation,
        id: &str,
        size: Size,
    ) -> Result<Reservation> {
        self.refuse_while_draining()?;
        self.claim(self.reserve_here(&old.team, size, Some(old.size))?, Some(id)).await
    }

    /// Reserves room for a VM that builds a template. It works on a node that is draining too.
    pub async fn reserve(&self, team: &TeamId, size: Size) -> Result<Reservation> {
        self.check_memory()?;
        self.claim(self.reserve_here(team, size, None)?, None).await
    }

    /// Whether this node has room for a VM, whatever other nodes run.
    pub fn has_room(&self, team: &TeamId, size: Size) -> bool {
        self.check_memory().is_ok() && self.reserve_here(team, size, None).is_ok()
    }

    fn refuse_while_draining(&self) -> Result<()> {
        match self.membership.is_draining() {
            true => Err(Error::Busy(format!("the node {} is draining", self.store.node()))),
            false => Ok(()),
        }
    }

    /// In a cluster, counts a reservation against its team's quotas.
    async fn claim(&self, mut reserved: Reservation, sandbox: Option<&str>) -> Result<Reservation> {
        if !self.membership.has_peers() {
            return Ok(reserved);
        }
        // It is held first, so that it is released even if no answer comes.
        let number = reserved.claim.insert(self.claims.hold()).number;
        let (team, size @ Size { cpus, memory_mib }) = (&reserved.team, reserved.size);
        let claim = Claim { number, team, sandbox, cpus, memory_mib };
        match self.store.claim(claim, self.allowed(team)).await? {
            None => Ok(reserved),
            Some(refusal) => Err(self.team_is_full(team, refusal.quota, size, refusal.used)),
        }
    }

    fn reserve_here(
        &self,
        team: &TeamId,
        size: Size,
        replaced: Option<Size>,
    ) -> Result<Reservation> {
        let (limits, free_disk) = (&self.limits, self.free_disk_bytes()?);
        self.check_reserve(free_disk)?;
        let allowed = match self.membership.has_peers() {
            true => Running { sandboxes: u64::MAX, cpus: u64::MAX, memory_mib: u64::MAX },
            false => self.allowed(team),
        };
        let memory_mib = self.memory_capacity_mib(free_disk);
        let mut ledger = self.ledger.lock();
        ledger.capacity.memory_mib = memory_mib;
        replaced.inspect(|&old| ledger.remove(team, old));
        let admitted = ledger.admit(team, size, allowed);
        replaced.inspect(|&old| ledger.add(team, old));
        match admitted {
            Ok(()) => Ok(self.reservation(team, size)),
            Err(Full::Team(quota)) => Err(self.team_is_full(team, quota, size, ledger.of(team))),
            Err(Full::Node) => Err(self.busy(
                "sandboxes",
                &format!("this node already runs {} sandboxes", limits.sandboxes),
            )),
            Err(Full::Memory) => Err(self.memory_is_promised(memory_mib)),
        }
    }

    /// Counts a sandbox that was admitted before a restart or on another node, even past a limit.
    pub fn force_reserve(&self, team: &TeamId, size: Size) -> Reservation {
        self.ledger.lock().add(team, size);
        self.reservation(team, size)
    }

    /// How many reservations a team has on this node.
    pub fn running_here(&self, team: &TeamId) -> u32 {
        self.ledger.lock().of(team).sandboxes.try_into().unwrap_or(u32::MAX)
    }

    /// Waits for a turn to restore a VM. If a whole burst started at once, all of it would be late.
    pub async fn turn_to_start(&self, team: &TeamId) -> Result<Turn> {
        let longest = seconds(self.limits.queue_seconds);
        match tokio::time::timeout(longest, self.starting.take(team)).await {
            Ok(Some(turn)) => Ok(turn),
            Ok(None) => {
                let most = self.limits.queued_starts;
                let why = format!(
                    "{most} sandboxes are already waiting to start, and the team has its share of \
                     those places"
                );
                Err(self.busy("queued_starts", &why))
            }
            Err(_) => {
                Err(self.busy("queue_seconds", &format!("no turn to start came in {longest:?}")))
            }
        }
    }

    /// The time that many seconds from now, if a sandbox may live so long.
    pub fn deadline(&self, seconds: u32) -> Result<Timestamp> {
        let longest = self.limits.max_timeout_seconds;
        if seconds > longest {
            return Err(Error::Invalid(format!(
                "a timeout may be at most {longest} seconds (limits.max_timeout_seconds)"
            )));
        }
        Ok(now() + SignedDuration::from_secs(seconds.into()))
    }

    /// Fails if the team may have no further named snapshot or paused sandbox.
    pub async fn check_snapshot_quota(&self, team: &TeamId) -> Result<()> {
        let most = self.limits.snapshots_per_team;
        if self.store.count_stored(team).await? >= most {
            self.metrics.refused("snapshots_per_team");
            return Err(Error::OverQuota(format!(
                "the team already has {most} snapshots and paused sandboxes \
                 (limits.snapshots_per_team); delete or kill one"
            )));
        }
        Ok(())
    }

    /// Whether any caller is waiting for a VM to be restored.
    pub fn is_starting_any(&self) -> bool {
        self.starting.in_use() > 0
    }

    pub fn set_cpu_contended(&self, is_contended: bool) {
        self.is_cpu_contended.store(is_contended, Ordering::Relaxed);
    }

    /// Whether the host's CPU is busy, and several teams have sandboxes on it.
    pub fn is_cpu_contended(&self) -> bool {
        self.is_cpu_contended.load(Ordering::Relaxed)
    }

    /// How full the node is, by the nearest of its limits or by the host's memory.
    pub fn load_percent(&self) -> u32 {
        let capacity_mib = self.free_disk_bytes().map(|free| self.memory_capacity_mib(free));
        let MemoryState { total_bytes, available_bytes, .. } = self.memory();
        let used = 100 - (100 * available_bytes / total_bytes.max(1)).min(100);
        let mut ledger = self.ledger.lock();
        ledger.capacity.memory_mib = capacity_mib.unwrap_or(ledger.capacity.memory_mib);
        let load = ledger.load_percent().max(used);
        load.try_into().unwrap_or(u32::MAX)
    }

    fn reservation(&self, team: &TeamId, size: Size) -> Reservation {
        Reservation { ledger: self.ledger.clone(), team: team.clone(), size, claim: None }
    }

    fn team_is_full(&self, team: &TeamId, quota: Quota, size: Size, used: Running) -> Error {
        let state = match quota {
            Quota::Cpus => format!("uses {} vCPUs and asks for {}", used.cpus, size.cpus),
            Quota::Memory => format!(
                "uses {} MiB of memory and asks for {} MiB",
                used.memory_mib, size.memory_mib
            ),
            _ => format!("already runs {} sandboxes", used.sandboxes),
        };
        // Harbor waits and tries again only if it finds E2B's words.
        let advice = "that is its maximum number of concurrent sandboxes, so kill or pause one, or \
            wait for one to end";
        self.over_quota(team, quota, &state, advice)
    }

    fn busy(&self, limit: &'static str, why: &str) -> Error {
        self.metrics.refused(limit);
        Error::Busy(format!("{why} (limits.{limit}); try again later"))
    }
}
