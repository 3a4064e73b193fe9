//! Named snapshots, forks and rollbacks.

use std::sync::Arc;

use axum::Json;
use axum::http::HeaderMap;
use sandboxd_api::{
    Connection, Fork, ForkOutcome, NewSnapshot, Paging, Revision, Rollback, Snapshot,
    change_metadata,
};
use sandboxd_artifacts::Name;
use sandboxd_sandbox::Sandbox;
use sandboxd_store::{Cursor, Keep, NamedSnapshot, SnapshotFilter};
use serde_json::json;

use super::create::check_variables;
use super::durable::Durable;
use super::idempotent::once;
use super::paging::Window;
use super::views;
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Caller, IdempotencyKey, Object, Owned, Params, Shared, Team};
use crate::headers::requested_node;
use crate::reply::{Created, JsonWith, Page, Result};

/// E2B's default. A fork that names no timeout gets its parent's, and no less than this.
const LEAST_FORK_SECONDS: u32 = 15;

pub async fn create(
    app: Shared,
    Owned(sandbox): Owned,
    key: IdempotencyKey,
    Object(body): Object<NewSnapshot>,
) -> Result<Created<Snapshot>> {
    let (team, request) =
        (sandbox.record().team.clone(), json!(["snapshot", sandbox.record().id, body]));
    once(app.clone(), team, key, request, take(app, sandbox, body)).await.map(JsonWith)
}

async fn take(app: Shared, sandbox: Arc<Sandbox>, body: NewSnapshot) -> Result<Snapshot> {
    refuse_unknown(&body.unknown, "")?;
    if body.ttl_seconds == Some(0) {
        return Err(ApiError::bad_request("ttlSeconds must be at least 1, or null"));
    }
    let labels = &sandbox.record().spec.metadata;
    let new = sandboxd_scheduler::NewSnapshot {
        name: parse(body.name)?,
        keep: Keep::from_request(body.memory),
        metadata: change_metadata(labels, body.metadata.unwrap_or_default())?,
        ttl_seconds: body.ttl_seconds,
    };
    let named = app.scheduler.take_snapshot(&sandbox, new).await?;
    let durable = Durable::among(&app, Vec::new()).await?;
    Ok(view(&named, &durable))
}

pub async fn list(
    app: Shared,
    Team(team): Team,
    Params(search): Params<sandboxd_api::SnapshotFilter>,
    Params(paging): Params<Paging>,
) -> Result<Page<Vec<Snapshot>>> {
    let (name, tag) = parse(search.name)?.map(|Name { name, tag }| (name, tag)).unzip();
    let window = Window::of(paging)?;
    let filter = SnapshotFilter {
        name,
        tag: tag.flatten(),
        sandbox_id: search.sandbox_id,
        after: window.after.clone(),
        with_env: false,
    };
    let found = app.store.snapshots(&team, &filter, window.wanted()).await?;
    let durable = Durable::among(&app, found.iter().map(|it| &*it.snapshot_id).collect()).await?;
    let place = |named: &NamedSnapshot| Cursor { started_at: named.created_at, id: named.id() };
    Ok(window.page(&found, place, |named| view(named, &durable)))
}

pub async fn fork(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    headers: HeaderMap,
    key: IdempotencyKey,
    Object(body): Object<Fork>,
) -> Result<Created<Vec<ForkOutcome>>> {
    // The answer has tokens of the caller's own key.
    let (team, request) =
        (caller.team.clone(), json!(["fork", sandbox.record().id, caller.key.id, body]));
    let work = start_children(app.clone(), caller, sandbox, requested_node(&headers), body);
    once(app, team, key, request, work).await.map(JsonWith)
}

async fn start_children(
    app: Shared,
    caller: Caller,
    sandbox: Arc<Sandbox>,
    pin: Option<String>,
    body: Fork,
) -> Result<Vec<ForkOutcome>> {
    refuse_unknown(&body.unknown, "")?;
    let spec = &sandbox.record().spec;
    let fork = sandboxd_scheduler::Fork {
        count: body.count.unwrap_or(1),
        timeout_seconds: body.timeout.unwrap_or(spec.timeout_seconds.max(LEAST_FORK_SECONDS)),
        metadata: body.metadata.map(|it| change_metadata(&spec.metadata, it)).transpose()?,
        env: body.env_vars.unwrap_or_default(),
        step: body.step,
        is_temporary: body.temporary == Some(true),
        history: body.history.unwrap_or(spec.history),
    };
    check_variables(&fork.env)?;
    let placement = match &app.node {
        Some(node) => node.fork_placement(pin),
        None => Box::new(app.scheduler.clone()),
    };
    let children = app.scheduler.fork(&sandbox, fork, placement).await?;
    let outcomes = children.into_iter().map(|child| match child {
        Ok(child) => ForkOutcome::Sandbox(views::connection(&child, &app, &caller.key)),
        Err(error) => ForkOutcome::Error(ApiError::from(error).body()),
    });
    Ok(outcomes.collect())
}

pub async fn roll_back(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    Object(body): Object<Rollback>,
) -> Result<Json<Connection>> {
    let to = match (body.snapshot_id, body.step) {
        (Some(name), None) => Revision::Snapshot(name),
        (None, Some(number)) => Revision::Step(number),
        _ => return Err(ApiError::bad_request("a rollback needs either snapshotID or step")),
    };
    app.scheduler.roll_back(&sandbox, &to, Keep::from_request(body.memory)).await?;
    Ok(Json(views::connection(&sandbox.record(), &app, &caller.key)))
}

fn parse(name: Option<String>) -> Result<Option<Name>> {
    Ok(name.filter(|name| !name.is_empty()).map(|name| name.parse()).transpose()?)
}

fn view(named: &NamedSnapshot, durable: &Durable) -> Snapshot {
    Snapshot {
        snapshot_id: named.id(),
        names: vec![named.id()],
        created_at: named.created_at,
        expires_at: named.expires_at,
        sandbox_id: named.sandbox_id.clone(),
        template_id: named.details.template_id.clone(),
        size_bytes: named.details.bytes,
        memory: named.details.has_memory,
        metadata: named.details.metadata.clone(),
        durable: durable.has(Some(&named.snapshot_id)),
    }
}
