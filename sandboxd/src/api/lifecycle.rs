//! Pause, connect and resume, and how long a paused sandbox is kept.

use axum::Json;
use axum::http::StatusCode;
use sandboxd_engine::Connect;
use sandboxd_store::Keep;
use serde::Deserialize;

use super::extract::{Object, Owned};
use super::unbuilt::Others;
use super::views::Connection;
use super::{ApiError, Shared};

const CONNECT_TIMEOUT_SECONDS: u32 = 300;
const RESUME_TIMEOUT_SECONDS: u32 = 15;
/// From an hour to a hundred years, as on E2B.
const RETENTION_SECONDS: std::ops::RangeInclusive<u32> = 3600..=3_155_760_000;

/// What a request's `memory` asks for.
pub fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::Disk } else { Keep::Memory }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    /// Every pause that is asked for requires that.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn pause(
    Owned(sandbox): Owned,
    Object(body): Object<Pause>,
) -> Result<StatusCode, ApiError> {
    body.others.refuse_any_in_use("")?;
    sandbox.pause(keep(body.memory)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConnectRequest {
    timeout: Option<u32>,
    /// Ours.
    #[serde(default)]
    own_timeout: bool,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

type Connected = Result<(StatusCode, Json<Connection>), ApiError>;

pub async fn connect(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<ConnectRequest>,
) -> Connected {
    body.others.refuse_any_in_use("")?;
    let record = sandbox.record();
    if body.cpu_count.is_some_and(|cpus| cpus != record.cpus)
        || body.memory_mb.is_some_and(|mib| mib != record.memory_mib)
    {
        return Err(ApiError::unsupported("changing a sandbox's cpuCount or memoryMB"));
    }
    let connect = Connect {
        timeout_seconds: body.timeout.unwrap_or(CONNECT_TIMEOUT_SECONDS),
        own_timeout: body.own_timeout,
        keep: keep(body.memory),
    };
    let has_resumed = sandbox.connect(connect).await?;
    let status = if has_resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(Connection::of(&sandbox.record(), &app.domain))))
}

/// The old route, which refuses a sandbox that runs.
pub async fn resume(
    app: Shared,
    Owned(sandbox): Owned,
    Object(mut body): Object<ConnectRequest>,
) -> Connected {
    let record = sandbox.record();
    if !record.seems_paused() {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            format!("sandbox {} is already running", record.id),
        ));
    }
    body.timeout.get_or_insert(RESUME_TIMEOUT_SECONDS);
    Ok((StatusCode::CREATED, connect(app, Owned(sandbox), Object(body)).await?.1))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Retention {
    /// It may be null, but not missing.
    #[serde(deserialize_with = "Option::deserialize")]
    paused_retention_seconds: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn set_retention(
    Owned(sandbox): Owned,
    Object(body): Object<Retention>,
) -> Result<StatusCode, ApiError> {
    body.others.refuse_any_in_use("")?;
    sandbox.set_retention(check_retention(body.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn check_retention(seconds: Option<u32>) -> Result<Option<u32>, ApiError> {
    if seconds.is_some_and(|seconds| !RETENTION_SECONDS.contains(&seconds)) {
        return Err(ApiError::bad_request(
            "pausedRetentionSeconds must be from 3600 (an hour) to 100 years, or null",
        ));
    }
    Ok(seconds)
}
