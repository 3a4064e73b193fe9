//! Named snapshots, forks and rollbacks.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use sandboxd_engine::Name;
use sandboxd_store::{Cursor, NamedSnapshot, SnapshotFilter};
use serde::Deserialize;
use serde_json::{Value, json};

use super::durable::Durable;
use super::extract::{Object, Owned, Params, Team};
use super::lifecycle::keep;
use super::paging::Paging;
use super::unbuilt::Others;
use super::views::Connection;
use super::{ApiError, Shared};

/// E2B's default. A fork that names no timeout gets its parent's, and no less than this.
const LEAST_FORK_SECONDS: u32 = 15;

#[derive(Deserialize)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    body.others.refuse_any_in_use("")?;
    let named = app.engine.snapshot(&sandbox, parse(body.name)?, keep(body.memory)).await?;
    let durable = Durable::among(&app, Vec::new()).await?;
    Ok((StatusCode::CREATED, Json(view(&named, &durable))))
}

#[derive(Deserialize)]
pub struct Search {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
}

pub async fn list(
    app: Shared,
    Team(team): Team,
    Params(search): Params<Search>,
    Params(paging): Params<Paging>,
) -> Result<Response, ApiError> {
    let (name, tag) = parse(search.name)?.map(|Name { name, tag }| (name, tag)).unzip();
    let filter = SnapshotFilter {
        name,
        tag: tag.flatten(),
        sandbox_id: search.sandbox_id,
        after: paging.after()?,
    };
    let found = app.engine.store.snapshots(&team, &filter, paging.wanted()?).await?;
    let durable = Durable::among(&app, found.iter().map(|it| &*it.snapshot_id).collect()).await?;
    let place = |named: &NamedSnapshot| Cursor { started_at: named.created_at, id: named.id() };
    Ok(paging.reply(&found, place, |named| view(named, &durable)))
}

#[derive(Deserialize)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn fork(
    app: Shared,
    Owned(sandbox): Owned,
    headers: HeaderMap,
    Object(body): Object<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>), ApiError> {
    body.others.refuse_any_in_use("")?;
    let timeout =
        body.timeout.unwrap_or(sandbox.record().lifecycle.timeout_seconds.max(LEAST_FORK_SECONDS));
    let (count, pin) = (body.count.unwrap_or(1), crate::cluster::pin(&headers));
    let children = app.engine.fork(&sandbox, count, timeout, pin.as_deref()).await?;
    let views = children.into_iter().map(|child| match child {
        Ok(child) => json!({"sandbox": Connection::of(&child, &app.domain)}),
        Err(error) => json!({"error": ApiError::from(error).body()}),
    });
    Ok((StatusCode::CREATED, Json(views.collect())))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    memory: Option<bool>,
}

pub async fn roll_back(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Rollback>,
) -> Result<Json<Connection>, ApiError> {
    app.engine.roll_back(&sandbox, &body.snapshot_id, keep(body.memory)).await?;
    Ok(Json(Connection::of(&sandbox.record(), &app.domain)))
}

fn parse(name: Option<String>) -> Result<Option<Name>, ApiError> {
    Ok(name.filter(|name| !name.is_empty()).map(|name| name.parse()).transpose()?)
}

fn view(named: &NamedSnapshot, durable: &Durable) -> Value {
    let mut view = json!({"snapshotID": named.id(), "names": [named.id()]});
    if let Some(is_durable) = durable.has(Some(&named.snapshot_id)) {
        view["durable"] = is_durable.into();
    }
    view
}
