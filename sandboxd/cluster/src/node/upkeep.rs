//! The background work of a node. What concerns the whole cluster is left to the leader.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sandboxd_common::{Membership, rest_after_scan};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{Node, NodeParts};

const ENCRYPT_INTERVAL: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// A scan that took less than this was mostly waiting for its turn.
const QUICK_SCAN: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(600);

/// When a piece of work is done again.
#[derive(Clone, Copy)]
enum Again {
    /// Twelve times in a lease.
    Often,
    /// That often, and also when this is notified.
    Upon(fn(&NodeParts) -> &Notify),
    /// That often while it is quick. It reads more the more is stored, and then rests for longer.
    AfterRest,
    After(Duration),
}

impl Node {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        use Again::{After, AfterRest, Often, Upon};
        self.parts.tasks.spawn_until_stopped(self.clone().keep_moving_on_request());
        self.repeat("taking over", Often, |it| async move { it.take_over().await });
        self.repeat("taking back", Often, |it| async move { it.take_back().await });
        self.repeat("indexing", AfterRest, |it| async move { it.index().await });
        self.repeat("draining", Often, |it| async move { it.drain().await });
        self.repeat("tidying up", Often, |it| async move {
            it.parts.replicator.tidy(&it.parts.sandboxes).await?;
            it.parts.cluster.exchange.trim_file_store().await
        });
        self.repeat("ending RDMA grants", Often, |it| async move {
            it.parts.cluster.exchange.rdma.iter().for_each(|exports| exports.expire());
            Ok(())
        });
        self.repeat("trimming the shared pool", AfterRest, |it| async move {
            it.parts.cluster.exchange.trim_shared_pool().await
        });
        self.repeat("describing", Upon(|it| &it.replicator.referenced), |it| async move {
            it.parts.replicator.describe_all().await
        });
        self.repeat("uploading", Upon(|it| &it.replicator.described), |it| async move {
            it.parts.replicator.upload_all().await
        });
        self.repeat("filling the shared device", Often, |it| async move {
            it.parts.replicator.fill_device().await
        });
        self.repeat("collecting garbage", Often, |it| async move {
            let exchange = &it.parts.cluster.exchange;
            if it.members().is_leader() {
                exchange.collect().await?;
            }
            exchange.sweep_if_due(it.members().is_leader().then_some(SWEEP_INTERVAL)).await
        });
        self.repeat("encrypting the bucket", After(ENCRYPT_INTERVAL), |it| async move {
            match it.members().is_leader() {
                true => it.parts.cluster.exchange.encrypt_earlier_objects().await,
                false => Ok(()),
            }
        });
    }

    /// Only the first of a run of failures is logged.
    fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        doing: &'static str,
        again: Again,
        work: fn(Arc<Self>) -> F,
    ) {
        let (node, often) = (self.clone(), self.members().interval());
        self.parts.tasks.spawn_until_stopped(async move {
            let mut was_failing = false;
            loop {
                let began = Instant::now();
                let failure = work(node.clone()).await.err();
                if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                    tracing::warn!("{doing}: {error:#}");
                }
                was_failing = failure.is_some();
                let rest = rest_after_scan(began.elapsed().saturating_sub(QUICK_SCAN));
                match again {
                    Again::Upon(event) => drop(timeout(often, event(&node.parts).notified()).await),
                    Again::AfterRest if !was_failing => {
                        sleep(rest.clamp(often, LONGEST_REST)).await
                    }
                    Again::After(interval) => sleep(interval).await,
                    Again::Often | Again::AfterRest => sleep(often).await,
                }
            }
        });
    }
}
