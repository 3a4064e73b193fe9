//! Where a create, a fork's child or a resume goes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use guest_image::Stock;
use hyper::Request;
use sandboxd_cluster::{NotSent, Preferences, by_key, rank};
use sandboxd_store::{NodeRecord, SandboxRecord, SnapshotFilter, TeamId, random_hex};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Need;
use crate::seed::{Saved, Seed, Way};
use crate::{Create, Engine, Error, Name};

/// Beside the time for the start itself.
const CHILD_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OFFERS: usize = 4;

/// All that another node needs to start a fork's child.
#[derive(Debug, Serialize, Deserialize)]
pub struct Child {
    snapshot: String,
    build: String,
    request: Create,
}

impl Engine {
    /// The nodes that can start from this template or snapshot, best first. With a `pin`, only the
    /// node of that name.
    async fn candidates(
        &self,
        artifact: Option<&str>,
        pin: Option<&str>,
    ) -> Result<Vec<NodeRecord>, Error> {
        let members = &self.node().members;
        let mut preferences = Preferences {
            here: members.name().into(),
            salt: random_hex::<4>(),
            ..Preferences::default()
        };
        if let Some(id) = artifact {
            let (artifact, replicas) =
                tokio::try_join!(self.store.artifact(id), self.store.replicas(id))?;
            preferences.saved_by = artifact.and_then(|it| serde_json::from_value(it.machine?).ok());
            preferences.replicas = replicas.into_iter().map(|replica| replica.node).collect();
        }
        let find = || {
            let mut ranked = rank(&members.nodes(), &preferences);
            ranked.retain(|node| pin.is_none_or(|pin| node.name == pin));
            ranked
        };
        if find().is_empty() {
            members.refresh().await?;
        }
        match (find(), pin) {
            (found, _) if !found.is_empty() => Ok(found),
            (_, Some(pin)) if members.node(pin).is_none() => {
                Err(Error::Invalid(format!("the cluster has no node '{pin}'")))
            }
            (_, Some(pin)) => Err(Error::Busy(format!(
                "the node {pin} is down or draining, or its hypervisor or CPU can't restore this"
            ))),
            (_, None) => Err(Error::Busy(
                "every node is down or draining, or has a hypervisor or a CPU that can't restore this".into(),
            )),
        }
    }

    /// For a create, in the order in which to ask them.
    pub async fn place(
        &self,
        team: &TeamId,
        template: &str,
        idempotency_key: Option<&str>,
        pin: Option<&str>,
    ) -> Result<Vec<NodeRecord>, Error> {
        if let Some(key) = idempotency_key
            && let Some(earlier) = self.store.sandbox_with_key(team, key).await?
            && let Some(owner) = self.node().members.node(&earlier.node)
        {
            return Ok(vec![owner]);
        }
        let mut artifact = None;
        if let Some(name) =
            Name::existing(template).ok().filter(|it| Stock::named(&it.name).is_none())
        {
            artifact = self
                .store
                .tagged_build(team, &name.name, name.tag())
                .await?
                .and_then(|it| it.folder);
            if artifact.is_none() {
                let (tag, name) = (Some(name.tag().into()), Some(name.name));
                let filter = SnapshotFilter { name, tag, ..SnapshotFilter::default() };
                artifact =
                    self.store.snapshots(team, &filter, 1).await?.pop().map(|it| it.snapshot_id);
            }
        }
        let mut nodes = self.candidates(artifact.as_deref(), pin).await?;
        // Retries that overlap must meet on one node, where they take turns.
        if let Some(key) = idempotency_key {
            nodes = by_key(&nodes, key);
        }
        nodes.truncate(MAX_OFFERS);
        Ok(nodes)
    }

    /// A team's uploads and cached steps lie on one node, so its builds run there.
    pub fn build_node(&self, team: &TeamId) -> Option<NodeRecord> {
        by_key(&self.node().members.nodes(), team.as_str()).into_iter().next()
    }

    /// The node that a paused sandbox of this one's had better resume on, if there is one.
    pub async fn better_node(
        &self,
        record: &SandboxRecord,
        tried: &[&str],
        pin: Option<&str>,
    ) -> Result<Option<NodeRecord>, Error> {
        let snapshot = record.base.as_ref().map(|base| base.snapshot.as_str());
        let mut nodes = match self.candidates(snapshot, pin).await {
            Err(Error::Busy(_)) if pin.is_none() => return Ok(None),
            other => other?,
        };
        let has_room = self.admission.reserve(&record.team, record.memory_mib).is_ok();
        let is_here = |node: &NodeRecord| node.name == self.store.node();
        nodes.retain(|node| match is_here(node) {
            true => has_room,
            false => !tried.contains(&node.name.as_str()),
        });
        // One that has been sent here stays, if it can.
        if !tried.is_empty() && nodes.iter().any(is_here) {
            return Ok(None);
        }
        Ok(nodes.into_iter().next().filter(|node| !is_here(node)))
    }

    pub(crate) fn has_snapshot(&self, record: &SandboxRecord) -> bool {
        record
            .base
            .as_ref()
            .is_some_and(|base| self.snapshot_stores.get(&record.team, &base.snapshot).is_ok())
    }

    /// For a sandbox that must leave this node.
    pub(super) async fn other_node(&self, record: &SandboxRecord) -> Result<NodeRecord, Error> {
        let paused_in = record.paused.as_ref().and(record.base.as_ref());
        let mut nodes = self.candidates(paused_in.map(|base| base.snapshot.as_str()), None).await?;
        if paused_in.is_none() {
            let saved_by = Some(self.hypervisor().clone());
            nodes = rank(
                &nodes,
                &Preferences { saved_by, salt: record.id.clone(), ..Preferences::default() },
            );
        }
        let found = nodes.into_iter().find(|node| node.name != self.store.node());
        found.ok_or_else(|| Error::Busy("no other node is up that can restore it".into()))
    }

    pub(crate) async fn nodes_for_children(
        &self,
        saved: &Saved,
        pin: Option<&str>,
    ) -> Result<Vec<NodeRecord>, Error> {
        let mut nodes = self.candidates(Some(&saved.snapshot.id), pin).await?;
        nodes.truncate(MAX_OFFERS);
        Ok(nodes)
    }

    /// On the first of these nodes that admits it.
    pub(crate) async fn place_child(
        self: &Arc<Self>,
        nodes: &[NodeRecord],
        (saved, way): (&Saved, Way),
        offered: &OnceCell<()>,
        request: Create,
    ) -> Result<Arc<SandboxRecord>, Error> {
        let mut result = Err(Error::stopping());
        for node in nodes {
            result = if node.name == self.store.node() {
                let child = self.create_from(Seed::Snapshot(saved.clone(), way), request.clone());
                child.await.map(|child| child.record())
            } else {
                offered.get_or_try_init(|| self.offer(saved)).await?;
                let (snapshot, build) = (saved.snapshot.id.clone(), saved.build_id.clone());
                self.send_child(node, &Child { snapshot, build, request: request.clone() }).await
            };
            if !matches!(result, Err(Error::Busy(_))) {
                break;
            }
        }
        result
    }

    async fn send_child(
        &self,
        node: &NodeRecord,
        child: &Child,
    ) -> Result<Arc<SandboxRecord>, Error> {
        let ask = async {
            let request =
                Request::post("/peer/v1/children").body(serde_json::to_vec(child)?.into())?;
            let time_limit = self.cloner.timeout + CHILD_TIMEOUT;
            let answer = self.node().peers.ask(&node.address, request, time_limit).await?;
            anyhow::Ok(serde_json::from_slice::<Result<String, Error>>(&answer)?)
        };
        // A node that has seen the request may have started the child, so no other is asked.
        let id = ask.await.map_err(|error| {
            let message = format!("asking the node {}: {error:#}", node.name);
            if error.is::<NotSent>() { Error::Busy(message) } else { Error::Unavailable(message) }
        })??;
        Ok(self.store.sandbox(&id).await?.context("its row is gone")?.into())
    }

    /// Kills a fork's child, on whichever node it was started.
    pub(crate) async fn kill_child(&self, child: &SandboxRecord) -> Result<(), Error> {
        if let Some(sandbox) = self.find(&child.id) {
            return sandbox.kill().await;
        }
        if let Some(node) = &self.node
            && let Some(owner) = node.members.node(&child.node)
        {
            let request = Request::delete(format!("/peer/v1/sandboxes/{}", child.id));
            let request = request.body(().into()).map_err(anyhow::Error::from)?;
            node.peers.ask(&owner.address, request, CHILD_TIMEOUT).await?;
        }
        Ok(())
    }

    /// Returns its id.
    pub async fn start_child(self: &Arc<Self>, child: Child) -> Result<String, Error> {
        let Child { snapshot, build, request } = child;
        let saved = self.saved(&request.team, &snapshot, &build, Need::Readable).await?;
        Ok(self.create_from(Seed::Snapshot(saved, Way::Shared), request).await?.record().id.clone())
    }
}
