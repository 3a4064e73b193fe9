//! The calls that only nodes make. Nodes of two releases serve side by side in an upgrade, so these
//! may only be added to.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{StatusCode, Uri};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use sandboxd_cluster::Node;
use sandboxd_common::Error;

use crate::app::App;
use crate::error::ApiError;
use crate::proxy::{find_signer, parse_signed};

type OwnNode = State<Arc<Node>>;

pub fn router(app: Arc<App>, node: Arc<Node>) -> Router {
    let of_app = Router::new()
        .route("/peer/v1/sandboxes/{id}", get(has).delete(kill))
        .route("/peer/v1/images", post(offer_image))
        .route("/peer/v1/signed", get(has_signer));
    let of_node = Router::new()
        .route("/peer/v1/files/{file}/{chunk}/{blocks}", get(piece))
        .route("/peer/v1/rdma/{artifact}", post(grant_rdma))
        .route("/peer/v1/children", post(start_child))
        .route("/peer/v1/sandboxes/{id}", post(take_up))
        .route("/peer/v1/sandboxes/{id}/node", put(give_back));
    of_app.with_state(app).merge(of_node.with_state(node)).layer(DefaultBodyLimit::max(16 << 20))
}

async fn piece(
    node: OwnNode,
    Path((file, chunk, blocks)): Path<(String, u64, u64)>,
) -> Result<Vec<u8>, ApiError> {
    let piece = node.read_for_peer(file, chunk, blocks).await;
    piece.map_err(|error| ApiError::new(StatusCode::NOT_FOUND, format!("{error:#}")))
}

async fn grant_rdma(
    node: OwnNode,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<Vec<u8>, ApiError> {
    let grant = node.grant_rdma(&id, &body).await;
    grant.map_err(|error| ApiError::new(StatusCode::NOT_FOUND, format!("{error:#}")))
}

async fn start_child(node: OwnNode, body: Bytes) -> Json<Result<String, Error>> {
    let start = async {
        node.start_child(serde_json::from_slice(&body).map_err(anyhow::Error::from)?).await
    };
    Json(start.await)
}

async fn offer_image(State(app): State<Arc<App>>, body: Bytes) -> Json<Result<String, Error>> {
    let offer = async {
        let (image, size) = serde_json::from_slice(&body).map_err(anyhow::Error::from)?;
        let node = app.node.as_ref().expect("only a node has peers");
        node.offer_image(&app.images, &image, size).await
    };
    Json(offer.await)
}

async fn take_up(node: OwnNode, Path(id): Path<String>) -> Result<(), ApiError> {
    Ok(node.take_up(&id).await.map(drop)?)
}

async fn give_back(node: OwnNode, Path(id): Path<String>, to: String) -> Result<(), ApiError> {
    Ok(node.give_back(&id, &to).await?)
}

async fn has(State(app): State<Arc<App>>, Path(id): Path<String>) -> StatusCode {
    app.sandboxes.find(&id).map_or(StatusCode::NOT_FOUND, |_| StatusCode::OK)
}

async fn kill(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<(), ApiError> {
    match app.scheduler.find(&id).await? {
        Some(sandbox) => Ok(sandbox.kill().await?),
        None => Ok(()),
    }
}

async fn has_signer(State(app): State<Arc<App>>, uri: Uri) -> Result<(), ApiError> {
    find_signer(&app, parse_signed(&uri)?).await.0.map(drop)
}
