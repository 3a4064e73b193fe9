//! This daemon as one node of a cluster, and the background work that it does for that.

mod children;
mod drain;
mod images;
mod metrics;
mod ownership;
mod placing;
mod upkeep;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::{Error, Tasks, seconds};
use sandboxd_sandbox::{Registry, StoppedVm};
use sandboxd_scheduler::Scheduler;
use sandboxd_snapshot::Hypervisor;
use sandboxd_store::{Report, Store};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use self::children::Child;
use crate::bucket::BucketDown;
use crate::cluster::Cluster;
use crate::members::{Expelled, Members};
use crate::peers::Peers;
use crate::replication::Replicator;

const UPLOAD_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Says how many builds are under way.
pub struct BuildCount(pub Box<dyn Fn() -> usize + Send + Sync>);

impl std::fmt::Debug for BuildCount {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("BuildCount")
    }
}

#[derive(Debug)]
pub struct NodeParts {
    pub cluster: Arc<Cluster>,
    pub replicator: Replicator,
    pub store: Store,
    pub sandboxes: Arc<Registry>,
    pub scheduler: Arc<Scheduler>,
    pub builds: BuildCount,
    pub admission: Arc<Admission>,
    pub artifacts: Arc<Artifacts>,
    pub hypervisor: Hypervisor,
    /// The others whose snapshots it can restore.
    pub earlier_hypervisors: Vec<Hypervisor>,
    pub start_timeout: Duration,
    pub tasks: Tasks,
}

#[derive(Debug)]
pub struct Node {
    parts: NodeParts,
    /// The latest disks of sandboxes that other nodes took over while this one was down, by the
    /// sandboxes' ids.
    stranded_disks: Mutex<HashMap<String, Box<dyn StoppedVm>>>,
    served_bytes: AtomicU64,
    /// When its paused sandboxes were last indexed, and how things stood then.
    indexed: Mutex<Option<((u64, usize), Instant)>>,
    is_ready: AtomicBool,
    has_left: AtomicBool,
    left_to_drain: Mutex<Option<Vec<String>>>,
    report_changed: Notify,
    expelled: CancellationToken,
}

impl Node {
    /// Starts the background work. By now, nothing but this node's own sandboxes may run in its
    /// slots, because renewing the lease thaws them.
    pub fn start(
        parts: NodeParts,
        stranded_disks: HashMap<String, Box<dyn StoppedVm>>,
    ) -> Arc<Self> {
        let node = Arc::new(Self {
            parts,
            stranded_disks: stranded_disks.into(),
            served_bytes: 0.into(),
            indexed: None.into(),
            is_ready: false.into(),
            has_left: false.into(),
            left_to_drain: None.into(),
            report_changed: Notify::new(),
            expelled: CancellationToken::new(),
        });
        // These two go on while the daemon stops, which may take longer than a lease.
        let (renewing, fencing) = (node.clone(), node.clone());
        tokio::spawn(async move { renewing.keep_lease().await });
        tokio::spawn(async move { fencing.members().keep_fencing().await });

        node.start_upkeep();
        node
    }

    pub fn members(&self) -> &Members {
        &self.parts.cluster.members
    }

    pub fn peers(&self) -> &Peers {
        &self.parts.cluster.peers
    }

    /// Where clients reach the node of that name, if they can.
    pub fn url_of(&self, name: &str) -> Option<String> {
        self.members().nodes().get(name)?.report.url.clone()
    }

    /// See [`Replicator::register_all`].
    pub async fn register_artifacts(&self) -> Result<(), Error> {
        self.parts.replicator.register_all().await
    }

    /// Tells the other nodes whether this one serves requests, and so may be given sandboxes.
    pub async fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, SeqCst);
        // If this fails, the next renewal does it.
        if self.members().renew(&self.report()).await.is_ok() {
            let _ = self.members().refresh().await;
        }
    }

    /// Resolves when other nodes have marked this one as down. Its guests must then be killed.
    pub async fn expelled(&self) {
        self.expelled.cancelled().await;
    }

    /// For a daemon that has stopped its other work. The node may never come back.
    pub async fn finish_uploads(&self) {
        let (replicator, mut result) = (&self.parts.replicator, Ok(()));
        let upload = async {
            loop {
                result = replicator.describe_all().await.and(replicator.upload_all().await);
                match &result {
                    Err(error) if error.is::<BucketDown>() => sleep(UPLOAD_RETRY_DELAY).await,
                    _ => return,
                }
            }
        };
        let late = timeout(seconds(self.parts.cluster.settings.last_upload_seconds), upload).await;
        if let Err(error) = result.and(late.map_err(Into::into)) {
            tracing::error!("some snapshots are on this node alone until it is back: {error:#}");
        }
    }

    /// Hands its paused sandboxes to the other nodes. None of its sandboxes may be running.
    pub async fn leave(&self) -> Result<(), Error> {
        self.has_left.store(true, SeqCst);
        if let Some(device) = &self.parts.cluster.exchange.device
            && let Err(error) = device.release_all().await
        {
            tracing::warn!("this node keeps its part of the shared device: {error:#}");
        }
        if let Err(error) = self.members().leave().await {
            tracing::warn!("the others take over when this node's lease has run out: {error:#}");
        }
        Ok(self.parts.cluster.pager.quit().await?)
    }

    /// Reads some blocks of a chunk of a file, for another node.
    pub async fn read_for_peer(&self, file: String, chunk: u64, blocks: u64) -> Result<Vec<u8>> {
        let piece = self.parts.cluster.exchange.piece(file, chunk, blocks).await?;
        self.served_bytes.fetch_add(piece.len() as u64, SeqCst);
        Ok(piece)
    }

    /// Lets another node's pager read an artifact by RDMA. Both bodies are JSON.
    pub async fn grant_rdma(&self, artifact: &str, reader: &[u8]) -> Result<Vec<u8>> {
        let grant =
            self.parts.cluster.exchange.grant_rdma(artifact, serde_json::from_slice(reader)?);
        Ok(serde_json::to_vec(&grant.await?)?)
    }

    async fn keep_lease(&self) {
        let mut was_failing = false;
        loop {
            let failure = self.members().renew(&self.report()).await.err();
            match &failure {
                _ if self.has_left.load(SeqCst) => return,
                Some(error) if error.is::<Expelled>() => return self.expelled.cancel(),
                Some(error) if !was_failing => tracing::warn!("renewing the lease: {error:#}"),
                _ => {}
            }
            was_failing = failure.is_some();
            let _ = timeout(self.members().interval(), self.report_changed.notified()).await;
        }
    }

    fn report(&self) -> Report {
        let (running, paused) = self.parts.sandboxes.counts();
        let earlier = self.parts.earlier_hypervisors.iter();
        Report {
            template_format: sandboxd_snapshot::Manifest::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            is_ready: self.is_ready.load(SeqCst),
            earlier_machines: earlier.map(|it| serde_json::json!(it)).collect(),
            running,
            paused,
            load_percent: self.parts.admission.load_percent(),
            indexes_labels: true,
            can_lead: true,
            url: self.parts.cluster.settings.url.as_ref().map(|it| it.trim_end_matches('/').into()),
            decrypts: self.parts.cluster.pager.decrypts(),
            left_to_drain: self.left_to_drain.lock().clone(),
        }
    }
}
