//! The routes of E2B's envd, and who may call them.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Json, Router};
use guest_protocol::{Identity, TOKEN_HEADER, secrets_match};
use serde_json::{Value, json};
use tower_http::cors::CorsLayer;

use crate::agent::Agent;
use crate::error::{Code, Error, HttpError};
use crate::{files, process};

pub fn router(agent: Arc<Agent>) -> Router {
    Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/envs", get(envs))
        .route("/metrics", get(metrics))
        .route("/files", get(files::download).post(files::upload))
        .route("/files/compose", post(files::compose))
        .merge(process::routes())
        .merge(files::routes())
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        // Pages upload to signed URLs. No cookie grants anything here, so any origin may ask.
        .layer(CorsLayer::permissive())
        .with_state(agent)
}

/// The sandbox's identity, for a request that carries its token.
pub fn authorize(agent: &Agent, headers: &HeaderMap) -> Result<Arc<Identity>, Error> {
    let identity = agent.identity()?;
    let refuse = |why| Err(Error::new(Code::Unauthenticated, why));
    match (&identity.access_token, headers.get(TOKEN_HEADER)) {
        (None, _) => Ok(identity),
        (Some(token), Some(given)) if secrets_match(given.as_bytes(), token.as_bytes()) => {
            Ok(identity)
        }
        (Some(_), Some(_)) => refuse("the X-Access-Token header is not this sandbox's token"),
        (Some(_), None) => refuse("this sandbox needs its token in the X-Access-Token header"),
    }
}

async fn envs(
    State(agent): State<Arc<Agent>>,
    headers: HeaderMap,
) -> Result<Json<BTreeMap<String, String>>, HttpError> {
    Ok(Json(authorize(&agent, &headers)?.env.clone()))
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
