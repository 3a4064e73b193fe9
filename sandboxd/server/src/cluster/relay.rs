//! Passes requests on to other nodes.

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
use sandboxd_cluster::Node;
use sandboxd_store::{NodeRecord, TeamId};
use serde::de::DeserializeOwned;

use crate::app::App;
use crate::error::ApiError;
use crate::headers::HOPS_HEADER;
use crate::limits::Ticket;
use crate::proxy::splice;

const ASKED_AT_ONCE: usize = 32;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);
const GATHER_TIMEOUT: Duration = Duration::from_secs(25);

pub fn hops(parts: &Parts) -> u32 {
    parts.headers.get(HOPS_HEADER).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0)
}

fn passed_on(parts: &Parts, body: Body) -> Request {
    let mut request = Request::from_parts(parts.clone(), body);
    request.headers_mut().insert(HOPS_HEADER, (hops(parts) + 1).into());
    *request.version_mut() = Version::HTTP_11;
    request
}

/// Streams and WebSockets pass through.
pub async fn pass_on(node: &Node, to: &NodeRecord, parts: &Parts, body: Body) -> Result<Response> {
    let mut response = node.peers().send(&to.address, passed_on(parts, body)).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        && let Some(client) = parts.extensions.get::<OnUpgrade>()
    {
        tokio::spawn(splice(
            Ticket::of(&parts.extensions),
            client.clone(),
            hyper::upgrade::on(&mut response),
            std::future::pending(),
        ));
    }
    Ok(response)
}

/// The first other node that answers this path with success.
pub async fn search(node: &Node, path: &str) -> Option<NodeRecord> {
    let others = node.members().others();
    let ask = async |other: NodeRecord| {
        let request = Request::get(path).body(Body::empty()).ok()?;
        node.peers().ask(&other.address, request, SEARCH_TIMEOUT).await.ok().map(|_| other)
    };
    let mut answers = stream::iter(others).map(ask).buffer_unordered(ASKED_AT_ONCE);
    loop {
        if let found @ Some(_) = answers.next().await? {
            return found;
        }
    }
}

/// Sends this GET to each other node that runs sandboxes of the team, and returns their answers. A
/// node that fails to answer is left out.
pub async fn ask_team_nodes<T: DeserializeOwned>(
    app: &App,
    team: &TeamId,
    parts: &Parts,
) -> Result<Vec<T>, ApiError> {
    let Some(node) = app.node.as_ref().filter(|_| hops(parts) == 0) else {
        return Ok(Vec::new());
    };
    let mut names = app.store.nodes_of_team(team).await?;
    names.remove(node.members().name());
    let ask = async |name: String| {
        let (address, mut request) =
            (node.members().node(&name)?.address, passed_on(parts, Body::empty()));
        for name in [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::EXPECT] {
            request.headers_mut().remove(name);
        }
        serde_json::from_slice(&node.peers().ask(&address, request, GATHER_TIMEOUT).await.ok()?)
            .ok()
    };
    Ok(join_all(names.into_iter().map(ask)).await.into_iter().flatten().collect())
}
