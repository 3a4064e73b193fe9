//! Chooses the node for a create, a resume, a move or a build.

use guest_image::Stock;
use sandboxd_artifacts::Name;
use sandboxd_common::{Error, Result};
use sandboxd_snapshot::Hypervisor;
use sandboxd_store::{NodeRecord, SandboxRecord, TeamId, random_hex};

use super::Node;
use crate::placement::{Preferences, by_key, is_crowded, rank};

/// The most nodes that are asked to start one sandbox.
pub const MAX_OFFERS: usize = 4;
/// How many of the nodes that have an artifact are looked at, and how many nodes are returned.
const MAX_REPLICAS: u32 = 8;
const MAX_CANDIDATES: usize = 32;

/// What a search for nodes is about.
#[derive(Clone, Copy, Debug, Default)]
pub struct Search<'a> {
    /// The template or the snapshot to start from.
    pub artifact: Option<&'a str>,
    /// In its place, the hypervisor that will save one.
    pub saved_by: Option<&'a Hypervisor>,
    /// Only the node of this name will do.
    pub pin: Option<&'a str>,
    /// Retries that overlap must meet on one node, where they take turns.
    pub idempotency_key: Option<&'a str>,
}

impl Node {
    /// Some nodes that can start the sandbox, best first.
    pub(super) async fn candidates(&self, search: Search<'_>) -> Result<Vec<NodeRecord>> {
        let (members, store, pin) = (self.members(), &self.parts.store, search.pin);
        let mut preferences = Preferences {
            here: members.name().into(),
            salt: random_hex::<4>(),
            saved_by: search.saved_by.cloned(),
            ..Preferences::default()
        };
        if let Some(id) = search.artifact {
            let (artifact, replicas) =
                tokio::try_join!(store.artifact(id), store.some_replicas(id, MAX_REPLICAS))?;
            preferences.saved_by = artifact.and_then(|it| serde_json::from_value(it.machine?).ok());
            preferences.replicas = replicas;
        }
        let find = || {
            let nodes = members.nodes();
            let ranked = match (pin, search.idempotency_key) {
                (Some(pin), _) => rank(nodes.get(pin), &preferences),
                (None, Some(key)) => by_key(rank(nodes.all(), &preferences), key),
                // What is known of the others' loads is older, so they count only at need.
                (None, None) => Some(rank(nodes.recent_and(&preferences.replicas), &preferences))
                    .filter(|it| it.get(MAX_OFFERS).is_some_and(|node| !is_crowded(node)))
                    .unwrap_or_else(|| rank(nodes.all(), &preferences)),
            };
            Vec::from_iter(ranked.into_iter().take(MAX_CANDIDATES).cloned())
        };
        let mut found = find();
        if found.is_empty() {
            match pin {
                Some(pin) => members.read(&[pin.into()]).await?,
                None => members.refresh().await?,
            }
            found = find();
        }
        match (found, pin) {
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
        let search = Search { artifact: artifact.as_deref(), pin, idempotency_key, saved_by: None };
        let mut nodes = self.candidates(search).await?;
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
        by_key(self.members().nodes().all(), team.as_str()).into_iter().next().cloned()
    }

    /// The node on which one of this node's paused sandboxes had better resume, if there is one.
    /// `tried` has the nodes that have passed it on already.
    pub async fn better_node(
        &self,
        record: &SandboxRecord,
        tried: &[&str],
        pin: Option<&str>,
    ) -> Result<Option<NodeRecord>> {
        let artifact = record.base.as_ref().map(|base| base.snapshot.as_str());
        let mut nodes = match self.candidates(Search { artifact, pin, ..Search::default() }).await {
            Err(Error::Busy(_)) if pin.is_none() => return Ok(None),
            other => other?,
        };
        let has_room = self.parts.admission.has_room(&record.team, record.into());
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
        let artifact = paused_in.map(|base| base.snapshot.as_str());
        let search =
            Search { artifact, saved_by: Some(&self.parts.hypervisor), ..Search::default() };
        let nodes = self.candidates(search).await?;
        let found = nodes.into_iter().find(|node| node.name != self.members().name());
        found.ok_or_else(|| Error::Busy("no other node is up that can restore it".into()))
    }
}
