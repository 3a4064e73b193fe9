//! The engine as one node of a cluster. Outside one, nothing here runs.

mod artifacts;
mod drain;
mod ownership;
mod placing;
mod visits;

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sandboxd_cluster::{Cluster, Expelled};
use sandboxd_store::Report;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub(crate) use self::ownership::{Ticket, Tickets};
pub use self::placing::Child;
pub(crate) use self::visits::Need;
use self::visits::Visits;
use crate::Engine;

const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// For what a stopping node has paused to reach the bucket.
const LAST_UPLOADS_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct Node {
    cluster: Cluster,
    pub served_bytes: AtomicU64,
    visits: Visits,
    is_ready: AtomicBool,
    has_left: AtomicBool,
    left_to_drain: Mutex<Option<Vec<String>>>,
    report_changed: Notify,
    /// A row may have come to name an artifact.
    pub(crate) named: Notify,
    described: Notify,
    expelled: CancellationToken,
}

impl std::ops::Deref for Node {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Node {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            served_bytes: 0.into(),
            visits: Visits::default(),
            is_ready: false.into(),
            has_left: false.into(),
            left_to_drain: None.into(),
            report_changed: Notify::new(),
            named: Notify::new(),
            described: Notify::new(),
            expelled: CancellationToken::new(),
        }
    }

    /// Resolves when others have found this node down. Its guests must then be killed.
    pub async fn expelled(&self) {
        self.expelled.cancelled().await;
    }

    /// In the OpenMetrics text format, with no end.
    pub(crate) async fn metrics(&self) -> String {
        let (traffic, mut text) = (self.pager.traffic().await.unwrap_or_default(), String::new());
        let mut counter = |name: &str, help: &str, values: &[(String, u64)]| {
            let _ = writeln!(text, "# HELP sandboxd_{name} {help}\n# TYPE sandboxd_{name} counter");
            for (labels, value) in values {
                let _ = writeln!(text, "sandboxd_{name}_total{labels} {value}");
            }
        };
        let fetched = ["node", "bucket", "shared_pool"].map(|source| {
            let bytes = traffic.fetched_bytes.get(source).copied().unwrap_or(0);
            (format!("{{source=\"{source}\"}}"), bytes)
        });
        counter("fetched_bytes", "Of others' templates and snapshots.", &fetched);
        for (name, help, value) in [
            ("refetched_bytes", "Of those, what was here already.", traffic.refetched_bytes),
            ("bad_chunks", "Fetches that failed their check.", traffic.bad_chunks),
            ("served_bytes", "What other nodes have fetched.", self.served_bytes.load(SeqCst)),
            ("uploaded_bytes", "Sent to the bucket.", self.exchange.uploaded_bytes.load(SeqCst)),
        ] {
            counter(name, help, &[(String::new(), value)]);
        }
        text
    }
}

impl Engine {
    pub(crate) fn node(&self) -> &Node {
        self.node.as_ref().expect("only a cluster's nodes come here")
    }

    /// The slots must hold nothing but this node's own sandboxes by now.
    pub(crate) fn begin_upkeep(self: &Arc<Self>) {
        // These two go on while the engine stops, which may take longer than a lease.
        let (engine, fenced) = (self.clone(), self.clone());
        tokio::spawn(async move { engine.keep_lease().await });
        tokio::spawn(async move { fenced.node().members.keep_fencing().await });

        let interval = self.node().members.interval();
        self.repeat("taking over", interval, |_| None, |it| async move { it.take_over().await });
        self.repeat("taking back", interval, |_| None, |it| async move { it.take_back().await });
        self.repeat("draining", interval, |_| None, |it| async move { it.drain().await });
        self.repeat(
            "describing",
            interval,
            |node| Some(&node.named),
            |it| async move { it.describe_all().await },
        );
        self.repeat(
            "uploading",
            interval,
            |node| Some(&node.described),
            |it| async move { it.upload_all().await },
        );
        self.repeat("tidying up", interval, |_| None, |it| async move { it.tidy().await });
        self.repeat(
            "sweeping the bucket",
            SWEEP_INTERVAL,
            |node| Some(&node.exchange.needs_sweep),
            |it| async move { it.node().exchange.sweep().await },
        );
    }

    /// Logs the first of a run of failures.
    fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        doing: &'static str,
        interval: Duration,
        sooner: fn(&Node) -> Option<&Notify>,
        work: fn(Arc<Self>) -> F,
    ) {
        let engine = self.clone();
        self.until_stopped(async move {
            let (never, mut was_failing) = (Notify::new(), false);
            loop {
                let failure = work(engine.clone()).await.err();
                if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                    tracing::warn!("{doing}: {error:#}");
                }
                was_failing = failure.is_some();
                let pause = if was_failing {
                    interval.min(engine.node().settings.lease())
                } else {
                    interval
                };
                let _ = timeout(pause, sooner(engine.node()).unwrap_or(&never).notified()).await;
            }
        });
    }

    async fn keep_lease(&self) {
        let (node, mut was_failing) = (self.node(), false);
        loop {
            let failure = node.members.renew(&self.report()).await.err();
            match &failure {
                _ if node.has_left.load(SeqCst) => return,
                Some(error) if error.is::<Expelled>() => return node.expelled.cancel(),
                Some(error) if !was_failing => tracing::warn!("renewing the lease: {error:#}"),
                _ => {}
            }
            was_failing = failure.is_some();
            let _ = timeout(node.members.interval(), node.report_changed.notified()).await;
        }
    }

    fn report(&self) -> Report {
        let (node, (running, paused)) = (self.node(), self.counts());
        Report {
            version: env!("CARGO_PKG_VERSION").into(),
            is_ready: node.is_ready.load(SeqCst),
            earlier_machines: (self.cloner.earlier_runtimes.iter())
                .map(|runtime| serde_json::json!(runtime.hypervisor()))
                .collect(),
            running,
            paused,
            load_percent: self.admission.load_percent(),
            left_to_drain: node.left_to_drain.lock().clone(),
        }
    }

    /// Says whether it serves requests, which tells the other nodes to place sandboxes here.
    pub async fn set_ready(&self, is_ready: bool) {
        if is_ready {
            self.ready.cancel();
        }
        if let Some(node) = &self.node {
            node.is_ready.store(is_ready, SeqCst);
            // If this fails, the next renewal does it.
            if node.members.renew(&self.report()).await.is_ok() {
                let _ = node.members.refresh().await;
            }
        }
    }

    /// For a stopped engine in which nothing runs. Its paused sandboxes pass to the others.
    pub async fn leave_cluster(self: &Arc<Self>) -> Result<()> {
        let Some(node) = &self.node else {
            return Ok(());
        };
        let upload = async { self.describe_all().await.and(self.upload_all().await) };
        if let Err(error) =
            timeout(LAST_UPLOADS_TIMEOUT, upload).await.map_err(Into::into).flatten()
        {
            tracing::warn!("some snapshots are on this node alone until it is back: {error:#}");
        }
        node.has_left.store(true, SeqCst);
        if let Err(error) = node.members.leave().await {
            tracing::warn!("the others take over when this node's lease has run out: {error:#}");
        }
        node.pager.quit().await
    }
}
