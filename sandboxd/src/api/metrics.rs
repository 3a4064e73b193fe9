//! What sandboxes use: as the guest sees it, as the host sees it, and for Prometheus.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use futures_util::future::join_all;
use guest_protocol::Sample;
use jiff::Timestamp;
use sandboxd_snapshot::MemoryUse;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Owned, Params, Team};
use super::{ApiError, Shared};
use crate::cluster::ask_team_nodes;

const MAX_IDS: usize = 100;

pub async fn prometheus(app: Shared) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        app.engine.metrics().await,
    )
}

pub async fn memory(Owned(sandbox): Owned) -> Result<Json<MemoryUse>, ApiError> {
    Ok(Json(match sandbox.live() {
        Some(live) => live.memory().await?,
        None => MemoryUse::default(),
    }))
}

/// In Unix seconds, both included.
#[derive(Deserialize)]
pub struct Window {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn history(
    Owned(sandbox): Owned,
    Params(window): Params<Window>,
) -> Result<Json<Vec<Value>>, ApiError> {
    let window = window.start.unwrap_or(i64::MIN)..=window.end.unwrap_or(i64::MAX);
    if window.is_empty() {
        return Err(ApiError::bad_request("start is after end"));
    }
    // They are in the guest, and no reason to wake it.
    let samples = match sandbox.live() {
        Some(live) => live.samples().await?,
        None => Vec::new(),
    };
    Ok(Json(
        samples.iter().filter(|sample| window.contains(&sample.unix_seconds)).map(view).collect(),
    ))
}

#[derive(Deserialize)]
pub struct Ids {
    sandbox_ids: String,
}

/// A sandbox that has ended, is paused or doesn't answer is left out.
pub async fn latest(
    app: Shared,
    Team(team): Team,
    Params(ids): Params<Ids>,
    parts: Parts,
) -> Result<Json<Value>, ApiError> {
    let ids: Vec<_> = ids.sandbox_ids.split(',').collect();
    if ids.len() > MAX_IDS {
        return Err(ApiError::bad_request(format!(
            "sandbox_ids may name at most {MAX_IDS} sandboxes"
        )));
    }
    let last = async |id: &str| {
        let sandbox = app.engine.find(id).filter(|sandbox| sandbox.record().team == team)?;
        Some((id.to_owned(), view(sandbox.live()?.samples().await.ok()?.last()?)))
    };
    let (here, others) =
        tokio::join!(join_all(ids.into_iter().map(last)), ask_team_nodes(&app, &team, &parts));
    let mut found: BTreeMap<_, _> = here.into_iter().flatten().collect();
    found.extend(others?.iter().filter_map(|it| it["sandboxes"].as_object().cloned()).flatten());
    Ok(Json(json!({"sandboxes": found})))
}

fn view(sample: &Sample) -> Value {
    json!({
        "timestamp": Timestamp::from_second(sample.unix_seconds.max(0)).unwrap_or_default(),
        "timestampUnix": sample.unix_seconds,
        "cpuCount": sample.cpu_count,
        "cpuUsedPct": (f64::from(sample.cpu_used_pct) * 100.0).round() / 100.0,
        "memUsed": sample.mem_used,
        "memTotal": sample.mem_total,
        "memCache": sample.mem_cache,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    })
}
