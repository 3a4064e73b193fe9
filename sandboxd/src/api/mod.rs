//! E2B's control plane, and our own routes under `/sandboxd/v1/`.

mod create;
mod error;
mod extract;
mod lifecycle;
mod list;
mod logs;
mod metrics;
mod network;
mod paging;
mod sandboxes;
mod snapshots;
mod unbuilt;
mod views;

use std::sync::Arc;

use axum::Router;
use axum::routing::{any, delete, get, post, put};

pub use self::error::ApiError;
use crate::server::App;

type Shared = axum::extract::State<Arc<App>>;

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/health", get("Health check successful"))
        .route("/metrics", get(metrics::prometheus))
        .route("/sandboxes", post(create::v1).get(list::v1))
        .route("/v2/sandboxes", post(create::v2).get(list::v2))
        .route("/sandboxes/metrics", get(metrics::latest))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::delete).fallback(unbuilt::no_route))
        .route("/templates/tags", any(unbuilt::no_route))
        .route("/sandboxd/v1/sandboxes/{id}/rollback", post(snapshots::roll_back))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/{id}/logs", get(logs::v1))
        .route("/v2/sandboxes/{id}/logs", get(logs::v2))
        .route("/sandboxd/v1/sandboxes/{id}/memory", get(metrics::memory))
        .fallback(unbuilt::no_route)
        .method_not_allowed_fallback(unbuilt::wrong_method)
        .with_state(app)
}
