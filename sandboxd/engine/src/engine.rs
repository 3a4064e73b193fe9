//! The engine's own life, and finding sandboxes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guest_image::{Cache, Debian};
use jiff::{SignedDuration, Timestamp};
use parking_lot::RwLock;
use sandboxd_cluster::Cluster;
use sandboxd_jail::browser::BrowserJails;
use sandboxd_jail::{Refusals, SlotPool};
use sandboxd_net::egress::Egress;
use sandboxd_runtime::Runtime;
use sandboxd_snapshot::{Hypervisor, Tier};
use sandboxd_store::{Store, TeamId, now};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admission::Admission;
use crate::ballast::Ballast;
use crate::builds::Builds;
use crate::cluster::{Node, Tickets};
use crate::create::KeyLocks;
use crate::machine::Cloner;
use crate::metrics::Metrics;
use crate::recover::{Claims, StoppedSlots};
use crate::sandbox::explain_pause;
use crate::snapshots::SnapshotStores;
use crate::templates::{Catalog, Library};
use crate::{Error, Name, Sandbox, Settings};

/// How long, and for how many sandboxes, the reason for their end is kept.
const ENDED_KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);
const ENDED_KEPT: u32 = 10_000;
/// For whoever has just let go of a snapshot or a template to finish doing so.
const COLLECT_DELAY: Duration = Duration::from_millis(200);
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);
const FORGET_INTERVAL: Duration = Duration::from_secs(60);

/// What an engine is made from.
#[derive(Debug)]
pub struct Parts {
    pub settings: Settings,
    pub store: Store,
    pub cluster: Option<Cluster>,
    pub runtime: Arc<dyn Runtime>,
    /// These only restore the snapshots that they have saved.
    pub earlier_runtimes: Vec<Arc<dyn Runtime>>,
    /// For builds' steps, if it is another, with the folder of its slots.
    pub build_runtime: Option<(Arc<dyn Runtime>, PathBuf)>,
    pub egress: Egress,
    pub cache: Cache,
    pub debian: Debian,
    /// These three must be on one file system.
    pub templates: PathBuf,
    pub builds: PathBuf,
    pub slots: PathBuf,
    pub snapshots: PathBuf,
    pub pool: PathBuf,
    pub ballast: PathBuf,
    /// Where to note the system calls that VMMs are refused, if anywhere.
    pub refusals: Option<Refusals>,
    pub first_uid: u32,
    pub first_browser_uid: u32,
    pub browser_command: browser_pool::Launcher,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    PauseSandboxes,
    /// They run on, for the next daemon to adopt.
    KeepSandboxes,
}

#[derive(Debug)]
pub struct Engine {
    pub store: Store,
    /// None outside a cluster.
    pub node: Option<Node>,
    pub(crate) tickets: Tickets,
    pub(crate) settings: Settings,
    pub(crate) admission: Admission,
    pub(crate) cloner: Cloner,
    build_cloner: Option<Cloner>,
    pub(crate) egress: Egress,
    pub(crate) browsers: Arc<browser_pool::BrowserPool>,
    pub(crate) metrics: Arc<Metrics>,
    /// The running and the paused.
    pub(crate) sandboxes: RwLock<HashMap<String, Arc<Sandbox>>>,
    pub(crate) key_locks: KeyLocks,
    pub(crate) tasks: TaskTracker,
    pub(crate) library: Library,
    pub(crate) builds: Builds,
    pub(crate) catalog: Catalog,
    pub(crate) snapshot_stores: SnapshotStores,
    pub(crate) pool: sandboxd_snapshot::TierPool,
    pub(crate) ballast: Ballast,
    pub(crate) stopped_slots: StoppedSlots,
    /// Cancelled once it serves requests.
    pub(crate) ready: CancellationToken,
    stop: watch::Sender<Option<Stop>>,
}

impl Engine {
    /// Adopts the sandboxes that still run, and removes whatever has no owner.
    pub async fn open(parts: Parts) -> Result<Arc<Self>> {
        let Parts {
            settings,
            store,
            cluster,
            runtime,
            earlier_runtimes,
            build_runtime,
            egress,
            cache,
            debian,
            templates,
            builds,
            slots,
            snapshots,
            pool,
            ballast,
            refusals,
            first_uid,
            first_browser_uid,
            browser_command,
        } = parts;
        let tiers = sandboxd_snapshot::TierPool::open(Tier::list(&settings.pool.tiers, &pool))?;
        let snapshot_stores = SnapshotStores::open(snapshots)?;
        let metrics = Arc::new(Metrics::default());
        let admission = Admission::new(settings.limits.clone(), slots.clone(), metrics.clone())?;
        std::fs::create_dir_all(&templates)
            .with_context(|| format!("creating {}", templates.display()))?;
        let builds = Builds::open(builds, &settings.builds, &store).await?;
        egress.start().await.context("starting the egress process")?;
        let claims = Claims::load(&store, &slots).await?;
        let timeout = Duration::from_secs(settings.start.timeout_seconds.get().into());
        let browsers = browser_pool::BrowserPool::new(browser_pool::Parts {
            settings: settings.browser,
            cache: cache.clone(),
            debian: debian.clone(),
            cells: BrowserJails::open(&slots, first_browser_uid).await?,
            command: browser_command,
            start_timeout: timeout,
        });
        let nft = pmem_base::tool::find("nft")?;
        let jails = |runtime: &dyn Runtime, folder, spare| sandboxd_jail::Config {
            folder,
            root: runtime.root().to_owned(),
            devices: runtime.devices(settings.start.restore),
            containers: runtime.containers(),
            nft: nft.clone(),
            first_uid,
            spare,
            refusals: refusals.clone(),
        };
        let mut build_cloner = None;
        if let Some((runtime, folder)) = build_runtime {
            let (pool, _) =
                SlotPool::open(jails(&*runtime, folder, 0), &Default::default()).await?;
            build_cloner = Some(Cloner { runtime, earlier_runtimes: Vec::new(), pool, timeout });
        }
        let jails = jails(&*runtime, slots, settings.start.spare_slots);
        // Nothing after this may fail: dropping a survivor would kill it.
        let (pool, found) = SlotPool::open(jails, &claims.wanted()).await?;

        let engine = Arc::new(Self {
            store,
            node: cluster.map(Node::new),
            tickets: Tickets::default(),
            settings,
            admission,
            cloner: Cloner { runtime, earlier_runtimes, pool, timeout },
            build_cloner,
            egress,
            browsers,
            metrics,
            sandboxes: RwLock::default(),
            key_locks: KeyLocks::default(),
            tasks: TaskTracker::new(),
            library: Library::new(templates, cache, debian),
            builds,
            catalog: Catalog::default(),
            snapshot_stores,
            pool: tiers,
            ballast: Ballast(ballast),
            stopped_slots: StoppedSlots::default(),
            ready: CancellationToken::new(),
            stop: watch::Sender::new(None),
        });
        let lost = claims.settle(&engine, found).await;
        match engine.node {
            Some(_) => engine.begin_upkeep(),
            // In a cluster, what is cold is left to the bucket.
            None => engine.until_stopped(engine.clone().keep_compressing()),
        }
        for sandbox in lost {
            // So that the first caller already finds it ended or paused.
            sandbox.settled().await;
        }
        engine.until_stopped(engine.clone().forget_ended());
        engine.until_stopped(engine.clone().keep_trimming_cache());
        Ok(engine)
    }

    /// Returns when nothing is left but the sandboxes that were to be kept.
    pub async fn stop(&self, how: Stop) {
        self.set_ready(false).await;
        self.stop.send_replace(Some(how));
        self.tasks.close();
        self.tasks.wait().await;
        self.catalog.all().iter().for_each(|served| served.standbys.clear());
        self.browsers.close().await;
        for cloner in self.cloners() {
            cloner.pool.close().await;
        }
    }

    pub(crate) fn build_cloner(&self) -> &Cloner {
        self.build_cloner.as_ref().unwrap_or(&self.cloner)
    }

    pub(crate) fn cloners(&self) -> impl Iterator<Item = &Cloner> {
        [&self.cloner].into_iter().chain(&self.build_cloner)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    pub async fn stopping(&self) -> Stop {
        let mut stop = self.stop.subscribe();
        let how = stop.wait_for(Option::is_some).await.ok().and_then(|how| *how);
        how.expect("the engine holds the sender")
    }

    pub(crate) fn until_stopped(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let engine = self.clone();
        self.tasks.spawn(async move {
            tokio::select! {
                _ = engine.stopping() => {}
                () = work => {}
            }
        });
    }

    /// A row has come to name a snapshot or a template, and may have ceased to name another.
    pub(crate) fn note_named(&self) {
        self.snapshot_stores.released.notify_one();
        self.node.iter().for_each(|node| node.named.notify_one());
    }

    pub(crate) async fn keep_collecting(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            if let Err(error) = self.collect_snapshots().await.and(self.collect_templates().await) {
                tracing::warn!("removing unused snapshots and templates: {error:#}");
            }
            // A pass reads all that is stored, so the more there is, the fewer there are.
            let rest = (began.elapsed() * 10).clamp(COLLECT_DELAY, COLLECT_INTERVAL);
            let _ =
                tokio::time::timeout(COLLECT_INTERVAL, self.snapshot_stores.released.notified())
                    .await;
            tokio::time::sleep(rest).await;
        }
    }

    async fn forget_ended(self: Arc<Self>) {
        loop {
            let forgotten = self.store.forget_ended(now() - ENDED_KEPT_FOR, ENDED_KEPT).await;
            if let Err(error) = forgotten.and(self.store.shrink_log().await) {
                tracing::warn!("forgetting ended sandboxes: {error:#}");
            }
            self.ballast.refill().await;
            tokio::time::sleep(FORGET_INTERVAL).await;
        }
    }

    /// The id of the template that goes by `name`.
    pub fn template_id(name: &str) -> String {
        name.parse().map_or_else(|_| name.to_owned(), |name: Name| name.id())
    }

    /// The time that many seconds from now, if a sandbox may live so long.
    pub fn deadline(&self, seconds: u32) -> Result<Timestamp, Error> {
        let longest = self.settings.limits.max_timeout_seconds;
        if seconds > longest {
            return Err(Error::Invalid(format!(
                "a timeout may be at most {longest} seconds (limits.max_timeout_seconds)"
            )));
        }
        Ok(now() + SignedDuration::from_secs(seconds.into()))
    }

    /// A running or paused sandbox, of any team.
    pub fn find(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.sandboxes.read().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.read().values().cloned().collect()
    }

    /// A running or paused sandbox of this team. Another team's is answered like one that never
    /// was.
    pub async fn sandbox(&self, team: &TeamId, id: &str) -> Result<Arc<Sandbox>, Error> {
        match self.find(id) {
            Some(sandbox) if sandbox.record().team == *team => Ok(sandbox),
            _ => Err(Error::NotFound(self.explain_missing(Some(team), id).await)),
        }
    }

    /// Says that a sandbox was not found, in the words that E2B's clients look for, and why.
    /// Only its team learns what the guest last said.
    pub async fn explain_missing(&self, team: Option<&TeamId>, id: &str) -> String {
        let record = self.store.sandbox(id).await.ok().flatten();
        let record = record.filter(|record| team.is_none_or(|team| record.team == *team));
        let reason = record.and_then(|record| match (record.ended, record.paused) {
            (Some(ended), _) => Some(ended.reason),
            (None, paused) => paused.as_ref().map(explain_pause),
        });
        match (reason, team) {
            (None, _) => format!("sandbox {id} was not found"),
            (Some(reason), Some(_)) => format!("sandbox {id} was not found: {reason}"),
            (Some(reason), None) => format!(
                "sandbox {id} was not found: {}",
                reason.split(';').next().unwrap_or_default()
            ),
        }
    }

    /// How many sandboxes have a VM, and how many have none.
    pub fn counts(&self) -> (usize, usize) {
        let sandboxes = self.sandboxes.read();
        let paused = sandboxes.values().filter(|sandbox| sandbox.record().paused.is_some()).count();
        (sandboxes.len() - paused, paused)
    }

    pub fn hypervisor(&self) -> &Hypervisor {
        self.cloner.runtime.hypervisor()
    }

    /// For a create that says nothing of it.
    pub fn default_retention(&self) -> Option<u32> {
        self.settings.pause.retention_seconds.map(Into::into)
    }

    /// In the OpenMetrics text format.
    pub async fn metrics(&self) -> String {
        let (metrics, slots) = (&self.metrics, self.cloner.pool.counts());
        let ((running, paused), browsers) = (self.counts(), self.browsers.counts());
        for (gauge, count) in [
            (&metrics.sandboxes, running),
            (&metrics.paused, paused),
            (
                &metrics.standbys,
                self.catalog.all().iter().map(|served| served.standbys.count()).sum(),
            ),
            (&metrics.browsers, browsers.browsers),
            (&metrics.browser_agents, browsers.agents),
            (&metrics.ready_slots, slots.ready),
            (&metrics.slots, slots.all),
            (&metrics.slots_built, self.cloner.pool.built()),
        ] {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
        match &self.node {
            Some(node) => node.metrics().await + &metrics.encode(),
            None => metrics.encode(),
        }
    }
}
