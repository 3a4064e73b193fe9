//! Decides whether a sandbox may start, and when. A limit refuses at once; only a burst waits.

mod ledger;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use guest_protocol::Meminfo;
use parking_lot::Mutex;
use sandboxd_store::TeamId;
use tokio::sync::{Semaphore, SemaphorePermit};

use self::ledger::{Capacity, Full, Ledger};
use crate::metrics::Metrics;
use crate::{Error, Limits};

#[derive(Debug)]
pub struct Admission {
    limits: Limits,
    /// Where the sandboxes' disks lie.
    disks: PathBuf,
    ledger: Arc<Mutex<Ledger>>,
    starting: Semaphore,
    saving: Semaphore,
    queue: Semaphore,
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
    pub fn new(limits: Limits, disks: PathBuf, metrics: Arc<Metrics>) -> Result<Self> {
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
            metrics,
        })
    }

    pub fn reserve(&self, team: &TeamId, memory_mib: u32) -> Result<Reservation, Error> {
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

    /// For a team that has so many sandboxes on other nodes.
    pub fn check_team(&self, team: &TeamId, elsewhere: u32) -> Result<(), Error> {
        let all = self.ledger.lock().count_of(team.as_str()) + elsewhere;
        if all >= self.limits.sandboxes_per_team { Err(self.team_is_full()) } else { Ok(()) }
    }

    fn team_is_full(&self) -> Error {
        self.metrics.refused("sandboxes_per_team");
        Error::OverQuota(format!(
            "the team already runs {} sandboxes (limits.sandboxes_per_team); kill one or wait for \
             one to end",
            self.limits.sandboxes_per_team
        ))
    }

    /// By the nearest of its limits, or of the host's memory.
    pub fn load_percent(&self) -> u32 {
        let host = ["MemAvailable", "MemTotal"].map(|key| host_memory_mib(key).unwrap_or(1));
        let load = self.ledger.lock().load_percent().max(100 - (100 * host[0] / host[1]).min(100));
        load.try_into().unwrap_or(u32::MAX)
    }

    /// What the data folder has free beyond its reserve.
    pub fn spare_disk_bytes(&self) -> Result<Option<u64>> {
        let space = rustix::fs::statvfs(&self.disks).context("asking for the free disk space")?;
        Ok((space.f_bavail * space.f_frsize)
            .checked_sub(u64::from(self.limits.disk_reserve_mib) << 20))
    }

    pub fn check_disk(&self) -> Result<(), Error> {
        let reserve = self.limits.disk_reserve_mib;
        if self.spare_disk_bytes()?.is_none() {
            return Err(self.busy(
                "disk_reserve_mib",
                &format!("the data folder has under {reserve} MiB free"),
            ));
        }
        Ok(())
    }

    /// Waits for a turn to save a VM, which runs on meanwhile.
    pub async fn turn_to_save(&self) -> SemaphorePermit<'_> {
        self.saving.acquire().await.expect("it is never closed")
    }

    /// For a sandbox that is running already.
    pub fn count(&self, team: &TeamId, memory_mib: u32) -> Reservation {
        self.ledger.lock().add(team.as_str(), memory_mib);
        self.reservation(team, memory_mib)
    }

    /// Waits for a turn to restore a VM. Starting all of a burst at once would finish all of it
    /// late.
    pub async fn turn(&self) -> Result<SemaphorePermit<'_>, Error> {
        if let Ok(turn) = self.starting.try_acquire() {
            return Ok(turn);
        }
        let Ok(_place) = self.queue.try_acquire() else {
            let why =
                format!("{} sandboxes are already waiting to start", self.limits.queued_starts);
            return Err(self.busy("queued_starts", &why));
        };
        let time_limit = Duration::from_secs(self.limits.queue_seconds.into());
        match tokio::time::timeout(time_limit, self.starting.acquire()).await {
            Ok(Ok(turn)) => Ok(turn),
            _ => {
                Err(self.busy("queue_seconds", &format!("no turn to start came in {time_limit:?}")))
            }
        }
    }

    /// Whether no caller is waiting for a VM to be restored.
    pub fn is_quiet(&self) -> bool {
        self.starting.available_permits()
            >= self.limits.concurrent_starts.get().min(Semaphore::MAX_PERMITS)
    }

    pub fn has_memory(&self) -> bool {
        host_memory_mib("MemAvailable")
            .is_ok_and(|available| available >= self.limits.memory_reserve_mib.into())
    }

    fn reservation(&self, team: &TeamId, memory_mib: u32) -> Reservation {
        Reservation { ledger: self.ledger.clone(), team: team.clone(), memory_mib }
    }

    fn busy(&self, limit: &'static str, why: &str) -> Error {
        self.metrics.refused(limit);
        Error::Busy(format!("{why} (limits.{limit}); try again later"))
    }
}

fn host_memory_mib(key: &str) -> Result<u64> {
    Ok(Meminfo::read()?.bytes(key)? >> 20)
}
