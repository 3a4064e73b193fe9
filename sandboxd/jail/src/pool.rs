//! Hands out ready slots, while one background task cleans returned slots and builds new ones.
//!
//! That task handles one slot at a time unless spares are missing, so that a wave of kills can't
//! take the CPU and the kernel's locks from the sandboxes that are starting.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use sandboxd_net::Namespace;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{oneshot, watch};

use crate::cgroup::{Cgroup, POLL_INTERVAL, parent_cgroup};
use crate::config::Config;
use crate::handle::{Handles, SWAPPERS};
use crate::inventory::{Counts, Inventory};
use crate::jailed::{Jailed, ReadySlot};
use crate::job::Job;
use crate::process::{EXIT_TIMEOUT, Process};
use crate::slot::{Lease, Slot, SlotResources, lease_in};
use crate::stopped::StoppedSlot;

const SLOT_PREFIX: &str = "slot-";
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// With this many jobs queued, a start waits for a cleaned slot instead of building one. Otherwise
/// kills could outpace cleaning indefinitely.
const MAX_BACKLOG: usize = 128;
/// Cleaning mostly waits for the kernel to remove a network link, and concurrent jobs share that
/// wait.
const MAX_JOBS_AT_ONCE: usize = 16;

/// What to keep of a slot that an earlier daemon left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Adopt its VMM if that is still running. Otherwise keep its files.
    Vmm,
    Files,
}

#[derive(Debug, Default)]
pub struct Found {
    pub running: Vec<Jailed>,
    pub stopped: Vec<StoppedSlot>,
}

#[derive(Debug)]
pub struct SlotPool {
    config: Config,
    cgroup: Cgroup,
    inventory: Mutex<Inventory<ReadySlot>>,
    jobs: UnboundedSender<Job>,
    /// The length of the job queue when the last batch of jobs finished.
    backlog: watch::Sender<usize>,
    built: AtomicUsize,
}

/// Lists the processes in the slots in `folder`. The slots may belong to another process's pool.
pub fn jailed_pids(folder: &Path) -> Result<Vec<u32>> {
    let (parent, slots) = (parent_cgroup(folder)?, fs::read_dir(folder)?.flatten());
    Ok(slots.flat_map(|slot| parent.child(&slot.file_name().to_string_lossy()).pids()).collect())
}

/// Lists the lease ids of the slots in `folder`.
pub fn leases(folder: &Path) -> Result<Vec<String>> {
    Ok(fs::read_dir(folder)?.flatten().filter_map(|slot| lease_in(&slot.path())).collect())
}

impl SlotPool {
    /// Opens the pool. Of the slots that an earlier daemon left, it keeps those in `wanted` and
    /// removes the rest. The caller must hold the lock on the folder.
    pub async fn open(
        config: Config,
        wanted: &HashMap<Lease, Wanted>,
    ) -> Result<(Arc<Self>, Found)> {
        fs::create_dir_all(&config.folder)
            .with_context(|| format!("creating {}", config.folder.display()))?;
        let cgroup = parent_cgroup(&config.folder)?;
        cgroup.create_as_parent()?;
        // A swapper of the last daemon may still have a jail under its control.
        let (swappers, began) = (cgroup.child(SWAPPERS), Instant::now());
        while !swappers.pids().is_empty() && began.elapsed() < EXIT_TIMEOUT {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        swappers.empty().await?;
        let (jobs, queue) = mpsc::unbounded_channel();
        let inventory = Inventory::new(config.spare).into();
        let backlog = watch::Sender::new(0);
        let pool = Arc::new(Self { config, cgroup, inventory, jobs, backlog, built: 0.into() });

        let mut found = Found::default();
        if let Err(error) = pool.recover(wanted, &mut found).await {
            // A daemon that fails to start must leave the sandboxes running.
            found.running.into_iter().for_each(Jailed::abandon);
            return Err(error);
        }
        tokio::spawn(pool.clone().work(queue));
        Ok((pool, found))
    }

    async fn recover(&self, wanted: &HashMap<Lease, Wanted>, found: &mut Found) -> Result<()> {
        let mut numbers = BTreeSet::new();
        for folder in self.cgroup.folders().iter().chain([&self.config.folder]) {
            for entry in fs::read_dir(folder)? {
                let name = entry?.file_name();
                numbers.extend(
                    name.to_str()
                        .and_then(|name| name.strip_prefix(SLOT_PREFIX)?.parse::<u32>().ok()),
                );
            }
        }
        for number in numbers {
            let resources = self.resources(number);
            self.inventory.lock().reserve(number);
            let Some(lease) = resources.lease().filter(|lease| wanted.contains_key(lease)) else {
                self.destroy(&resources).await;
                continue;
            };
            if wanted[&lease] == Wanted::Vmm
                && let Some(jailed) = Jailed::adopt(&resources, lease.clone(), self.jobs.clone())?
            {
                found.running.push(jailed);
                continue;
            }
            let stopped = StoppedSlot { resources, lease, cleaner: self.jobs.clone() };
            // In a cluster, another node may own the sandbox by now, so kill whatever still runs
            // here.
            if let Err(error) = stopped.folder().await {
                tracing::error!(slot = number, "stopping a slot: {error:#}");
            }
            found.stopped.push(stopped);
        }
        Ok(())
    }

    /// Takes a ready slot. A slot is built here only if a burst has used up the spares.
    pub async fn take(self: &Arc<Self>) -> Result<ReadySlot> {
        let mut backlog = self.backlog.subscribe();
        let slot = loop {
            let slot =
                std::iter::from_fn(|| self.inventory.lock().take()).find(ReadySlot::is_alive);
            if slot.is_some() || *backlog.borrow() < MAX_BACKLOG {
                break slot;
            }
            backlog.changed().await?;
        };
        let _ = self.jobs.send(Job::Refill);
        match slot {
            Some(slot) => Ok(slot),
            None => self.build_for_caller(self.config.clone()).await,
        }
    }

    /// Builds a slot with another root and other devices than the spares have, to run a different
    /// VMM.
    pub async fn take_with(
        self: &Arc<Self>,
        root: PathBuf,
        devices: Vec<String>,
    ) -> Result<ReadySlot> {
        self.build_for_caller(Config { root, devices, ..self.config.clone() }).await
    }

    /// Builds a slot in its own task, so that cancelling the caller can't leave it half built.
    async fn build_for_caller(self: &Arc<Self>, config: Config) -> Result<ReadySlot> {
        let pool = self.clone();
        tokio::spawn(async move { pool.build(&config).await }).await?
    }

    pub fn counts(&self) -> Counts {
        self.inventory.lock().counts()
    }

    /// How many slots have been built, as opposed to reused.
    pub fn built(&self) -> usize {
        self.built.load(Ordering::Relaxed)
    }

    /// Removes the spare slots and all that have been dropped so far.
    pub async fn close(&self) {
        let (sender, closed) = oneshot::channel();
        let _ = self.jobs.send(Job::Close(sender));
        let _ = closed.await;
    }

    async fn work(self: Arc<Self>, mut queue: UnboundedReceiver<Job>) {
        let closed = loop {
            // Reusing a slot is cheaper than building one, so queued jobs go first.
            if queue.is_empty() && self.inventory.lock().wants_new() {
                match self.build(&self.config).await {
                    Ok(slot) => self.inventory.lock().put(slot),
                    Err(error) => {
                        tracing::warn!("building a spare slot: {error:#}");
                        tokio::time::sleep(RETRY_DELAY).await;
                    }
                }
                continue;
            }
            let (mut jobs, missing_spares) = (Vec::new(), self.inventory.lock().missing_spares());
            queue.recv_many(&mut jobs, missing_spares.clamp(1, MAX_JOBS_AT_ONCE)).await;
            let (mut cleanings, mut closed) = (Vec::new(), None);
            for job in jobs {
                match job {
                    Job::Clean(slot, process) => cleanings.push(self.recycle(slot, process)),
                    Job::Remove(resources) => self.remove(&resources).await,
                    Job::Refill => {}
                    Job::Close(sender) => closed = Some(sender),
                }
            }
            join_all(cleanings).await;
            if let Some(closed) = closed {
                break closed;
            }
            self.backlog.send_replace(queue.len());
        };
        self.backlog.send_replace(0);
        let spares = self.inventory.lock().close();
        drop(spares);
        while let Ok(job) = queue.try_recv() {
            match job {
                Job::Clean(slot, process) => self.recycle(slot, process).await,
                Job::Remove(resources) => self.remove(&resources).await,
                Job::Refill | Job::Close(_) => {}
            }
        }
        // The removal fails, as intended, if processes were left running for the next daemon.
        let _ = self.cgroup.child(SWAPPERS).remove();
        // The pager's open `cgroup.freeze` would not freeze a new cgroup of the same name.
        if !crate::side_cgroup::SideCgroup::Pager.exists(&self.config.folder) {
            let _ = self.cgroup.remove();
        }
        let _ = closed.send(());
    }

    async fn recycle(&self, slot: Slot, process: Arc<Process>) {
        // If this times out, so will the cleaning, which reports the error.
        let _ = tokio::time::timeout(EXIT_TIMEOUT, process.kill_and_wait()).await;
        let resources = slot.resources.clone();
        if self.inventory.lock().needs_spares() {
            let ready = async {
                if self.config.containers.is_some() || slot.resources.cgroup.has_container() {
                    slot.namespace.remove_veth().await?;
                }
                slot.clean().await?;
                ReadySlot::start_jailer(slot, &self.config, self.jobs.clone()).await
            };
            match ready.await {
                Ok(ready) => return self.inventory.lock().put(ready),
                Err(error) => tracing::info!(slot = resources.index, "replacing a slot: {error:#}"),
            }
            self.inventory.lock().note_discarded();
        }
        self.destroy(&resources).await;
    }

    async fn remove(&self, resources: &SlotResources) {
        self.destroy(resources).await;
        self.inventory.lock().note_discarded();
    }

    async fn build(&self, config: &Config) -> Result<ReadySlot> {
        let resources = self.resources(self.inventory.lock().claim());
        let ready = async {
            let cgroup = resources.cgroup.clone();
            tokio::task::spawn_blocking(move || cgroup.create()).await??;
            let namespace = Namespace::create(&self.config.nft).await?.into();
            ReadySlot::start_jailer(
                Slot { resources: resources.clone(), namespace },
                config,
                self.jobs.clone(),
            )
            .await
        };
        let ready = ready.await;
        match ready {
            Ok(_) => drop(self.built.fetch_add(1, Ordering::Relaxed)),
            Err(_) => self.destroy(&resources).await,
        }
        ready
    }

    /// Removes a slot and frees its number. If the removal fails, the number stays reserved so that
    /// no other slot gets the same uid.
    async fn destroy(&self, resources: &SlotResources) {
        match resources.remove().await {
            Ok(()) => self.inventory.lock().release(resources.index),
            Err(error) => {
                tracing::error!(slot = resources.index, "a slot can't be removed: {error:#}")
            }
        }
    }

    fn resources(&self, index: u32) -> SlotResources {
        let name = format!("{SLOT_PREFIX}{index}");
        SlotResources {
            index,
            uid: self.config.first_uid + index,
            folder: self.config.folder.join(&name),
            cgroup: self.cgroup.child(&name),
            handles: Handles::default(),
        }
    }
}
