//! Enforces the operator's `[limits]`: how many sandboxes may run, how many may start at once, and
//! how much memory and disk must stay free. A limit refuses at once; only a burst of starts waits.

mod ledger;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use guest_protocol::Meminfo;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use sandboxd_common::{Error, Limits, Membership, Metrics, Result, seconds};
use sandboxd_store::{Store, TeamId, now};
use tokio::sync::{Semaphore, SemaphorePermit};

use self::ledger::{Capacity, Full, Ledger};

#[derive(Debug)]
pub struct Admission {
    pub limits: Limits,
    /// A folder on the file system of the sandboxes' disks.
    disks: PathBuf,
    ledger: Arc<Mutex<Ledger>>,
    starting: Semaphore,
    saving: Semaphore,
    queue: Semaphore,
    store: Store,
    membership: Arc<dyn Membership>,
    metrics: Arc<Metrics>,
}

/// A sandbox's share of the limits, given back when dropped.
#[derive(Debug)]
pub struct Reservation {
    ledger: Arc<Mutex<Ledger>>,
    team: TeamId,
    memory_mib: u32,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ledger.lock().remove(self.team.as_str(), self.memory_mib);
    }
}

impl Admission {
    pub fn new(
        limits: Limits,
        disks: PathBuf,
        store: Store,
        membership: Arc<dyn Membership>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        #[expect(
            clippy::cast_possible_truncation,
            clippy::cast_sign_loss,
            reason = "the cast saturates"
        )]
        let memory_mib = (host_memory_mib("MemTotal")? as f64 * limits.memory_overcommit) as u64;
        let capacity = Capacity {
            sandboxes: limits.sandboxes,
            sandboxes_per_team: limits.sandboxes_per_team,
            memory_mib,
        };
        let permits = |count: usize| Semaphore::new(count.min(Semaphore::MAX_PERMITS));
        Ok(Self {
            ledger: Arc::new(Ledger::new(capacity).into()),
            starting: permits(limits.concurrent_starts.get()),
            saving: permits(limits.concurrent_starts.get()),
            queue: permits(limits.queued_starts),
            limits,
            disks,
            store,
            membership,
            metrics,
        })
    }

    /// Reserves room for a sandbox that is about to start or resume. The team's limit counts the
    /// whole cluster, but nodes don't wait for each other, so starts that overlap may pass it.
    pub async fn admit(&self, team: &TeamId, memory_mib: u32) -> Result<Reservation> {
        if self.membership.is_draining() {
            return Err(Error::Busy(format!("the node {} is draining", self.store.node())));
        }
        let elsewhere = self.membership.running_elsewhere(team).await?;
        if elsewhere > 0 && self.running_here(team) + elsewhere >= self.limits.sandboxes_per_team {
            return Err(self.team_is_full());
        }
        self.reserve(team, memory_mib)
    }

    /// Reserves room for a VM by this node's own limits, whatever other nodes run.
    pub fn reserve(&self, team: &TeamId, memory_mib: u32) -> Result<Reservation> {
        let limits = &self.limits;
        if !self.has_memory() {
            let why =
                format!("the host has under {} MiB of memory available", limits.memory_reserve_mib);
            return Err(self.busy("memory_reserve_mib", &why));
        }
        self.check_disk()?;
        let mut ledger = self.ledger.lock();
        match ledger.admit(team.as_str(), memory_mib) {
            Ok(()) => Ok(self.reservation(team, memory_mib)),
            Err(Full::Team) => Err(self.team_is_full()),
            Err(Full::Node) => Err(self.busy(
                "sandboxes",
                &format!("this node already runs {} sandboxes", limits.sandboxes),
            )),
            Err(Full::Memory) => {
                let why = format!(
                    "the sandboxes' memory would add up to over {} MiB",
                    ledger.capacity.memory_mib
                );
                Err(self.busy("memory_overcommit", &why))
            }
        }
    }

    /// Counts a sandbox that was admitted before a restart or on another node, even past a limit.
    pub fn force_reserve(&self, team: &TeamId, memory_mib: u32) -> Reservation {
        self.ledger.lock().add(team.as_str(), memory_mib);
        self.reservation(team, memory_mib)
    }

    /// How many reservations a team has on this node.
    pub fn running_here(&self, team: &TeamId) -> u32 {
        self.ledger.lock().count_of(team.as_str())
    }

    /// Waits for a turn to restore a VM. If a whole burst started at once, all of it would be late.
    pub async fn turn_to_start(&self) -> Result<SemaphorePermit<'_>> {
        if let Ok(turn) = self.starting.try_acquire() {
            return Ok(turn);
        }
        let Ok(_place) = self.queue.try_acquire() else {
            let why =
                format!("{} sandboxes are already waiting to start", self.limits.queued_starts);
            return Err(self.busy("queued_starts", &why));
        };
        let longest = seconds(self.limits.queue_seconds);
        match tokio::time::timeout(longest, self.starting.acquire()).await {
            Ok(Ok(turn)) => Ok(turn),
            _ => Err(self.busy("queue_seconds", &format!("no turn to start came in {longest:?}"))),
        }
    }

    /// Waits for a turn to save a VM, which runs on meanwhile.
    pub async fn turn_to_save(&self) -> SemaphorePermit<'_> {
        self.saving.acquire().await.expect("it is never closed")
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

    pub fn check_disk(&self) -> Result<()> {
        if self.spare_disk_bytes()?.is_none() {
            let why =
                format!("the data folder has under {} MiB free", self.limits.disk_reserve_mib);
            return Err(self.busy("disk_reserve_mib", &why));
        }
        Ok(())
    }

    /// What the data folder has free beyond its reserve, or none if it has less than that.
    pub fn spare_disk_bytes(&self) -> Result<Option<u64>> {
        let space = rustix::fs::statvfs(&self.disks).context("asking for the free disk space")?;
        Ok((space.f_bavail * space.f_frsize)
            .checked_sub(u64::from(self.limits.disk_reserve_mib) << 20))
    }

    pub fn has_memory(&self) -> bool {
        host_memory_mib("MemAvailable")
            .is_ok_and(|available| available >= self.limits.memory_reserve_mib.into())
    }

    /// Whether any caller is waiting for a VM to be restored.
    pub fn is_starting_any(&self) -> bool {
        self.starting.available_permits()
            < self.limits.concurrent_starts.get().min(Semaphore::MAX_PERMITS)
    }

    /// How full the node is, by the nearest of its limits or by the host's memory.
    pub fn load_percent(&self) -> u32 {
        let host = ["MemAvailable", "MemTotal"].map(|key| host_memory_mib(key).unwrap_or(1));
        let load = self.ledger.lock().load_percent().max(100 - (100 * host[0] / host[1]).min(100));
        load.try_into().unwrap_or(u32::MAX)
    }

    fn reservation(&self, team: &TeamId, memory_mib: u32) -> Reservation {
        Reservation { ledger: self.ledger.clone(), team: team.clone(), memory_mib }
    }

    fn team_is_full(&self) -> Error {
        self.metrics.refused("sandboxes_per_team");
        Error::OverQuota(format!(
            "the team already runs {} sandboxes (limits.sandboxes_per_team); kill one or wait for \
             one to end",
            self.limits.sandboxes_per_team
        ))
    }

    fn busy(&self, limit: &'static str, why: &str) -> Error {
        self.metrics.refused(limit);
        Error::Busy(format!("{why} (limits.{limit}); try again later"))
    }
}

fn host_memory_mib(key: &str) -> anyhow::Result<u64> {
    Ok(Meminfo::read()?.bytes(key)? >> 20)
}
