//! E2B's control plane, and our own routes under `/sandboxd/v1/`.

mod browser;
mod builds;
mod create;
mod durable;
mod error;
mod extract;
mod lifecycle;
mod list;
mod logs;
mod metrics;
mod network;
mod overview;
mod pages;
mod paging;
mod plan;
mod sandboxes;
mod snapshots;
mod tags;
mod templates;
mod unbuilt;
mod uploads;
mod views;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post, put};

pub use self::error::ApiError;
pub use self::extract::{parse_object, read_body, team_of};
use crate::server::App;

type Shared = axum::extract::State<Arc<App>>;

pub fn router(app: Arc<App>) -> Router {
    Router::new()
        .route("/health", get("Health check successful"))
        .route("/", get(pages::to_dashboard))
        .route("/dashboard", get(pages::to_dashboard))
        .route("/dashboard/", get(pages::index))
        .route("/dashboard/{name}", get(pages::dashboard))
        .route("/sandboxd/v1/openapi.json", get(pages::openapi))
        .route("/sandboxd/v1/overview", get(overview::get))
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
        .route("/default-templates", get(templates::stock))
        .route("/templates", get(templates::list_v1).fallback(unbuilt::no_route))
        .route("/v2/templates", get(templates::list_v2).fallback(unbuilt::no_route))
        .route("/v3/templates", post(builds::create))
        .route("/templates/aliases/{id}", get(templates::alias))
        .route("/templates/tags", post(tags::add).delete(tags::remove))
        .route(
            "/templates/{id}",
            get(templates::get_v1)
                .patch(templates::update)
                .delete(templates::delete)
                .fallback(unbuilt::no_route),
        )
        .route("/v2/templates/{id}", get(templates::get_v2).patch(templates::update))
        .route("/templates/{id}/tags", get(tags::list))
        .route("/templates/{id}/tags/count", get(tags::count))
        .route("/templates/{id}/tags/exists", get(tags::exists))
        .route("/templates/{id}/files/{hash}", get(uploads::link))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/builds/{build}/logs", get(builds::logs))
        .route("/sandboxd/v1/templates/{id}/prepare", post(templates::prepare))
        .route("/sandboxd/v1/uploads/{id}", put(uploads::receive))
        .route("/sandboxd/v1/build-cache", delete(builds::empty_cache))
        .route("/sandboxd/v1/sandboxes/{id}/rollback", post(snapshots::roll_back))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/{id}/logs", get(logs::v1))
        .route("/v2/sandboxes/{id}/logs", get(logs::v2))
        .route("/sandboxd/v1/sandboxes/{id}/memory", get(metrics::memory))
        .route("/sandboxd/v1/sandboxes/{id}/browser", post(browser::open))
        .route("/sandboxd/v1/sandboxes/{id}/browser/{token}", get(browser::forward))
        .route("/sandboxd/v1/sandboxes/{id}/browser/{token}/", get(browser::forward))
        .route("/sandboxd/v1/sandboxes/{id}/browser/{token}/{*rest}", get(browser::forward))
        .fallback(unbuilt::no_route)
        .method_not_allowed_fallback(unbuilt::wrong_method)
        .with_state(app)
}
