//! Serves the routes of E2B's envd. The handlers here check and decode requests, and leave the work
//! on commands and files to [`crate::process`] and [`crate::files`].

mod auth;
mod compose;
mod download;
mod filesystem;
mod form;
mod process;
mod request;
mod response;
mod transfer;
mod upload;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tower_http::cors::CorsLayer;

use self::auth::authorize;
use crate::agent::Agent;
use crate::error::{Code, Error, HttpError, blocking};
use crate::users::User;

pub fn router(agent: Arc<Agent>) -> Router {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/envs", get(envs))
        .route("/default-user", get(default_user))
        .route("/metrics", get(metrics))
        .route("/files", get(download::download).post(upload::upload))
        .route("/files/compose", post(compose::compose))
        .merge(process::routes())
        .merge(filesystem::routes())
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        // Web pages upload to signed URLs. No cookie grants access, so any origin is allowed.
        .layer(CorsLayer::permissive())
        .with_state(agent)
}

async fn envs(
    State(agent): State<Arc<Agent>>,
    headers: HeaderMap,
) -> Result<Json<BTreeMap<String, String>>, HttpError> {
    Ok(Json(authorize(&agent, &headers)?.env.clone()))
}

/// Ours, for the code interpreter: the account that runs a command which names none.
async fn default_user(
    State(agent): State<Arc<Agent>>,
    headers: HeaderMap,
) -> Result<Json<Value>, HttpError> {
    let identity = authorize(&agent, &headers)?;
    let describe = move || {
        let user = User::find(None, &identity)?;
        let (groups, User { name, uid, gid, home, .. }) = (user.groups(), user);
        Ok(json!({"name": name, "uid": uid, "gid": gid, "groups": groups, "home": home}))
    };
    Ok(Json(blocking(describe).await?))
}

async fn metrics(
    State(agent): State<Arc<Agent>>,
    headers: HeaderMap,
) -> Result<Json<Value>, HttpError> {
    authorize(&agent, &headers)?;
    let mut history = agent.metrics.history().map_err(|error| Error::io("sampling", error))?;
    let now = history.pop().ok_or_else(|| Error::new(Code::Internal, "no sample was taken"))?;
    Ok(Json(json!({
        "ts": now.unix_seconds,
        "cpu_count": now.cpu_count,
        "cpu_used_pct": now.cpu_used_pct,
        "mem_total": now.mem_total,
        "mem_used": now.mem_used,
        "mem_cache": now.mem_cache,
        "mem_total_mib": now.mem_total >> 20,
        "mem_used_mib": now.mem_used >> 20,
        "disk_total": now.disk_total,
        "disk_used": now.disk_used,
    })))
}

async fn unknown(method: Method, uri: Uri) -> HttpError {
    let message = format!("envd has no route {method} {}", uri.path());
    Error::new(Code::Unimplemented, message).into()
}
