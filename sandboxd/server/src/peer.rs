//! The calls that only nodes make. Nodes of two releases serve side by side in an upgrade, so these
//! may only be added to.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use sandboxd_engine::Error;

use crate::app::App;
use crate::error::ApiError;
use crate::proxy::Target;

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/peer/v1/files/{file}/{chunk}/{blocks}", get(piece))
        .route("/peer/v1/children", post(start_child))
        .route("/peer/v1/sandboxes/{id}", get(has).post(take_up).delete(kill))
        .route("/peer/v1/sandboxes/{id}/node", put(give_back))
        .route("/peer/v1/signed", get(has_signer))
        .layer(DefaultBodyLimit::max(16 << 20))
        .with_state(app)
}

async fn piece(
    State(app): State<Arc<App>>,
    Path((file, chunk, blocks)): Path<(String, u64, u64)>,
) -> Result<Vec<u8>, ApiError> {
    let cut = move || {
        let node = app.engine.node.as_ref().expect("only a node has peers");
        let piece = node.exchange.piece(&file, chunk, blocks)?;
        node.served_bytes.fetch_add(piece.len() as u64, Ordering::Relaxed);
        Ok(piece)
    };
    let piece = tokio::task::spawn_blocking(cut).await.map_err(anyhow::Error::from).flatten();
    piece.map_err(|error| ApiError::new(StatusCode::NOT_FOUND, format!("{error:#}")))
}

async fn start_child(State(app): State<Arc<App>>, body: Bytes) -> Json<Result<String, Error>> {
    let start = async {
        app.engine.start_child(serde_json::from_slice(&body).map_err(anyhow::Error::from)?).await
    };
    Json(start.await)
}

async fn has(State(app): State<Arc<App>>, Path(id): Path<String>) -> StatusCode {
    app.engine.find(&id).map_or(StatusCode::NOT_FOUND, |_| StatusCode::OK)
}

async fn take_up(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<(), ApiError> {
    Ok(app.engine.take_up(&id).await.map(drop)?)
}

async fn kill(State(app): State<Arc<App>>, Path(id): Path<String>) -> Result<(), ApiError> {
    match app.engine.find(&id) {
        Some(sandbox) => Ok(sandbox.kill().await?),
        None => Ok(()),
    }
}

async fn give_back(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    node: String,
) -> Result<(), ApiError> {
    Ok(app.engine.give_back(&id, &node).await?)
}

async fn has_signer(State(app): State<Arc<App>>, request: Request) -> Result<(), ApiError> {
    Target::from_signature(&app, &request).map(drop)
}
