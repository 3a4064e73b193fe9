//! Starts a fork's children on the best nodes that admit them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use hyper::Request;
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result};
use sandboxd_events::{asker, with_asker};
use sandboxd_sandbox::RestoreMode;
use sandboxd_scheduler::{Create, ForkPlacement};
use sandboxd_store::{Actor, NodeRecord, SandboxRecord, SpecColumns, TeamId};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Node;
use super::placing::{MAX_OFFERS, Search};
use crate::peers::NotSent;

/// How long another node gets to answer, on top of the time for a start.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// All that another node needs to start a child. Nodes of different releases send it to each other,
/// so a new field needs a default.
#[derive(Debug, Serialize, Deserialize)]
pub struct Child {
    snapshot: String,
    build: String,
    request: ChildRequest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    asker: Option<Actor>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ChildRequest {
    team: TeamId,
    template: String,
    #[serde(flatten)]
    spec: SpecColumns,
    secure: bool,
    public: bool,
    parent: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ancestors: Vec<String>,
}

impl Child {
    fn new(snapshot: &OpenSnapshot, request: &Create) -> Self {
        let Create { team, template, spec, secure, public, parent, ancestors, .. } =
            request.clone();
        let request = ChildRequest {
            team,
            template,
            spec: (&spec).into(),
            secure,
            public,
            parent,
            ancestors,
        };
        Self {
            snapshot: snapshot.id().into(),
            build: snapshot.template.id(),
            request,
            asker: asker(),
        }
    }
}

impl ChildRequest {
    fn into_create(self) -> anyhow::Result<Create> {
        let Self { team, template, spec, secure, public, parent, ancestors } = self;
        let spec = spec.try_into().context("reading the child's spec")?;
        Ok(Create { team, template, spec, secure, public, parent, ancestors, ..Create::default() })
    }
}

struct Placement {
    node: Arc<Node>,
    pin: Option<String>,
    candidates: Vec<NodeRecord>,
    /// Set once the snapshot is ready for other nodes, which a fork that stays here never needs.
    published: OnceCell<()>,
}

impl Node {
    /// The placement for one fork. With a `pin`, its children start on the node of that name.
    pub fn fork_placement(self: &Arc<Self>, pin: Option<String>) -> Box<dyn ForkPlacement> {
        let (candidates, published) = Default::default();
        Box::new(Placement { node: self.clone(), pin, candidates, published })
    }

    /// Starts a child for another node, and returns its id.
    pub async fn start_child(
        &self,
        Child { snapshot, build, request, asker }: Child,
    ) -> Result<String> {
        let (request, replication) = (request.into_create()?, &self.parts.artifacts.replication);
        let open =
            replication.open_snapshot(&request.team, &snapshot, &build, Need::Readable).await?;
        let start = self.parts.scheduler.start_child(&open, RestoreMode::Shared, &request);
        Ok(with_asker(asker, start).await?.id.clone())
    }

    async fn send_child(&self, to: &NodeRecord, child: &Child) -> Result<Arc<SandboxRecord>> {
        let ask = async {
            let request =
                Request::post("/peer/v1/children").body(serde_json::to_vec(child)?.into())?;
            let time_limit = self.parts.start_timeout + ANSWER_TIMEOUT;
            let answer = self.peers().ask(&to.address, request, time_limit).await?;
            anyhow::Ok(serde_json::from_slice::<Result<String>>(&answer)?)
        };
        // A node that has seen the request may have started the child, so no other is asked.
        let id = ask.await.map_err(|error| {
            let message = format!("asking the node {}: {error:#}", to.name);
            if error.is::<NotSent>() { Error::Busy(message) } else { Error::Unavailable(message) }
        })??;
        Ok(self.parts.store.sandbox(&id).await?.context("its row is gone")?.into())
    }
}

#[async_trait]
impl ForkPlacement for Placement {
    async fn prepare(&mut self, snapshot: &OpenSnapshot) -> Result<()> {
        let (artifact, pin) = (Some(snapshot.id()), self.pin.as_deref());
        self.candidates =
            self.node.candidates(Search { artifact, pin, ..Search::default() }).await?;
        self.candidates.truncate(MAX_OFFERS);
        Ok(())
    }

    async fn start_child(
        &self,
        snapshot: &OpenSnapshot,
        mode: RestoreMode,
        request: &Create,
    ) -> Result<Arc<SandboxRecord>> {
        let (parts, mut result) = (&self.node.parts, Err(Error::stopping()));
        for candidate in &self.candidates {
            result = if candidate.name == parts.store.node() {
                parts.scheduler.start_child(snapshot, mode, request).await
            } else {
                let publish = || parts.artifacts.replication.publish(snapshot);
                self.published.get_or_try_init(publish).await?;
                self.node.send_child(candidate, &Child::new(snapshot, request)).await
            };
            if !matches!(result, Err(Error::Busy(_))) {
                break;
            }
        }
        result
    }

    async fn kill_child(&self, child: &SandboxRecord) -> Result<()> {
        if let Some(sandbox) = self.node.parts.scheduler.find(&child.id).await? {
            return sandbox.kill().await;
        }
        if let Some(owner) = self.node.members().node(&child.node) {
            let request = Request::delete(format!("/peer/v1/sandboxes/{}", child.id));
            let request = request.body(().into()).map_err(anyhow::Error::from)?;
            self.node.peers().ask(&owner.address, request, ANSWER_TIMEOUT).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sandboxd_store::{Keep, SandboxSpec};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_child_passes_to_and_from_a_node_of_the_first_release() {
        let mut theirs = json!({
            "team": "t", "template": "base", "secure": true, "public": false, "parent": "p",
            "metadata": {"a": "b"}, "env": {"C": "d"},
            "lifecycle": {
                "auto_pause": "disk", "auto_resume": false, "timeout_seconds": 9,
                "retention_seconds": null, "own_browser": true,
            },
            "network": {
                "allow_internet_access": false, "allow_out": [], "deny_out": [],
                "mask_request_host": null, "hide_localhost_ports": false,
            },
        });
        let ours: ChildRequest = serde_json::from_value(theirs.clone()).unwrap();
        assert_eq!(serde_json::to_value(&ours).unwrap(), theirs);

        // That release also sends these, and takes them for null when they are missing.
        for name in ["cpus", "memory_mib", "idempotency"] {
            theirs[name] = json!(null);
        }
        let ours: ChildRequest = serde_json::from_value(theirs).unwrap();
        let SandboxSpec { auto_pause, timeout_seconds, own_browser, env, network, .. } =
            ours.into_create().unwrap().spec;
        assert_eq!((auto_pause, timeout_seconds, own_browser), (Some(Keep::Disk), 9, true));
        assert_eq!((&*env["C"], network.allow_internet_access), ("d", Some(false)));
    }
}
