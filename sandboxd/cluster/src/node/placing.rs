//! Chooses the node for a create, a resume, a move or a build.

use guest_image::Stock;
use sandboxd_artifacts::Name;
use sandboxd_common::{Error, Result};
use sandboxd_store::{NodeRecord, SandboxRecord, TeamId, random_hex};

use super::Node;
use crate::placement::{Preferences, by_key, rank};

/// The most nodes that are asked to start one sandbox.
pub const MAX_OFFERS: usize = 4;

impl Node {
    /// The nodes that can start from this template or snapshot, best first. With a `pin`, only the
    /// node of that name.
    pub(super) async fn candidates(
        &self,
        artifact: Option<&str>,
        pin: Option<&str>,
    ) -> Result<Vec<NodeRecord>> {
        let (members, store) = (self.members(), &self.parts.store);
        let mut preferences = Preferences {
            here: members.name().into(),
            salt: random_hex::<4>(),
            ..Preferences::default()
        };
        if let Some(id) = artifact {
            let (artifact, replicas) = tokio::try_join!(store.artifact(id), store.replicas(id))?;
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
                "every node is down or draining, or has a hypervisor or a CPU that can't restore \
                 this"
                    .into(),
            )),
        }
    }

    /// The nodes to offer a create to, in the order in which to ask them.
    pub async fn place(
        &self,
        team: &TeamId,
        template: &str,
        idempotency_key: Option<&str>,
        pin: Option<&str>,
    ) -> Result<Vec<NodeRecord>> {
        if let Some(key) = idempotency_key
            && let Some(earlier) = self.parts.store.sandbox_with_key(team, key).await?
            && let Some(owner) = self.members().node(&earlier.node)
        {
            return Ok(vec![owner]);
        }
        let artifact = self.artifact_named(team, template).await?;
        let mut nodes = self.candidates(artifact.as_deref(), pin).await?;
        // Retries that overlap must meet on one node, where they take turns.
        if let Some(key) = idempotency_key {
            nodes = by_key(&nodes, key);
        }
        nodes.truncate(MAX_OFFERS);
        Ok(nodes)
    }

    /// Returns none for a stock template, which every node has, and for a name that doesn't exist.
    async fn artifact_named(&self, team: &TeamId, name: &str) -> Result<Option<String>> {
        let Some(name) = Name::existing(name).ok().filter(|it| Stock::reserved(&it.name).is_none())
        else {
            return Ok(None);
        };
        let build = self.parts.store.tagged_build(team, &name.name, name.tag()).await?;
        match build.and_then(|build| build.folder) {
            Some(folder) => Ok(Some(folder)),
            None => {
                Ok(self.parts.artifacts.find_snapshot(team, &name).await?.map(|it| it.snapshot_id))
            }
        }
    }

    /// A team's uploads and cached steps lie on one node, so its builds run there.
    pub fn build_node(&self, team: &TeamId) -> Option<NodeRecord> {
        by_key(&self.members().nodes(), team.as_str()).into_iter().next()
    }

    /// The node on which one of this node's paused sandboxes had better resume, if there is one.
    /// `tried` has the nodes that have passed it on already.
    pub async fn better_node(
        &self,
        record: &SandboxRecord,
        tried: &[&str],
        pin: Option<&str>,
    ) -> Result<Option<NodeRecord>> {
        let snapshot = record.base.as_ref().map(|base| base.snapshot.as_str());
        let mut nodes = match self.candidates(snapshot, pin).await {
            Err(Error::Busy(_)) if pin.is_none() => return Ok(None),
            other => other?,
        };
        let has_room = self.parts.admission.reserve(&record.team, record.into()).is_ok();
        let is_here = |node: &NodeRecord| node.name == self.members().name();
        nodes.retain(|node| match is_here(node) {
            true => has_room,
            false => !tried.contains(&node.name.as_str()),
        });
        // A sandbox that has been sent here stays, if it can.
        if !tried.is_empty() && nodes.iter().any(is_here) {
            return Ok(None);
        }
        Ok(nodes.into_iter().next().filter(|node| !is_here(node)))
    }

    /// The best node for a sandbox that must leave this one.
    pub(super) async fn other_node(&self, record: &SandboxRecord) -> Result<NodeRecord> {
        let paused_in = record.paused.as_ref().and(record.base.as_ref());
        let mut nodes = self.candidates(paused_in.map(|base| base.snapshot.as_str()), None).await?;
        if paused_in.is_none() {
            let saved_by = Some(self.parts.launcher.hypervisor().clone());
            let salt = record.id.clone();
            nodes = rank(&nodes, &Preferences { saved_by, salt, ..Preferences::default() });
        }
        let found = nodes.into_iter().find(|node| node.name != self.members().name());
        found.ok_or_else(|| Error::Busy("no other node is up that can restore it".into()))
    }
}
