//! Finds the node that has a sandbox, and passes requests on to it.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{StatusCode, Version, header};
use axum::response::Response;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use sandboxd_engine::Node;
use sandboxd_store::{NodeRecord, TeamId};
use serde_json::Value;

use super::HOPS_HEADER;
use crate::api::ApiError;
use crate::proxy::splice;
use crate::server::App;

const MAX_OWNERS: usize = 100_000;
const ASKED_AT_ONCE: usize = 32;
const SEARCH_PATIENCE: Duration = Duration::from_secs(3);
const GATHER_PATIENCE: Duration = Duration::from_secs(25);

/// Where sandboxes last were. A node that no longer has one passes the request on in turn.
#[derive(Debug, Default)]
pub struct Owners(Mutex<HashMap<String, String>>);

impl Owners {
    pub(super) fn get(&self, id: &str) -> Option<String> {
        self.0.lock().get(id).cloned()
    }

    pub(super) fn note(&self, id: &str, node: &str) {
        let mut owners = self.0.lock();
        if owners.len() >= MAX_OWNERS {
            owners.clear();
        }
        owners.insert(id.into(), node.into());
    }
}

pub(super) fn hops(parts: &Parts) -> u32 {
    parts.headers.get(HOPS_HEADER).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0)
}

fn passed_on(parts: &Parts, body: Body) -> Request {
    let mut request = Request::from_parts(parts.clone(), body);
    request.headers_mut().insert(HOPS_HEADER, (hops(parts) + 1).into());
    *request.version_mut() = Version::HTTP_11;
    request
}

/// With streams and WebSockets.
pub(super) async fn pass_on(
    node: &Node,
    to: &NodeRecord,
    parts: &Parts,
    body: Body,
) -> Result<Response> {
    let mut response = node.peers.send(&to.address, passed_on(parts, body)).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(client) = parts.extensions.get::<OnUpgrade>()
    {
        tokio::spawn(splice(
            client.clone(),
            hyper::upgrade::on(&mut response),
            std::future::pending(),
        ));
    }
    Ok(response)
}

/// The first other node that answers this path with success.
pub(super) async fn search(node: &Node, path: &str) -> Option<NodeRecord> {
    let mut others = node.members.nodes().to_vec();
    others.retain(|it| it.is_up && it.name != node.members.name());
    let ask = async |other: NodeRecord| {
        let request = Request::get(path).body(Body::empty()).ok()?;
        node.peers.ask(&other.address, request, SEARCH_PATIENCE).await.ok().map(|_| other)
    };
    let mut answers = stream::iter(others).map(ask).buffer_unordered(ASKED_AT_ONCE);
    loop {
        if let found @ Some(_) = answers.next().await? {
            return found;
        }
    }
}

/// What the other nodes that run sandboxes of the team's answer to this GET. One that fails to is
/// left out.
pub async fn ask_team_nodes(
    app: &App,
    team: &TeamId,
    parts: &Parts,
) -> Result<Vec<Value>, ApiError> {
    let Some(node) = app.engine.node.as_ref().filter(|_| hops(parts) == 0) else {
        return Ok(Vec::new());
    };
    let mut names = app.engine.store.nodes_of_team(team).await?;
    names.remove(node.members.name());
    let ask = async |name: String| {
        let (address, mut request) =
            (node.members.node(&name)?.address, passed_on(parts, Body::empty()));
        for name in [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::EXPECT] {
            request.headers_mut().remove(name);
        }
        serde_json::from_slice(&node.peers.ask(&address, request, GATHER_PATIENCE).await.ok()?).ok()
    };
    Ok(join_all(names.into_iter().map(ask)).await.into_iter().flatten().collect())
}
