//! One running sandbox: get, connect, timeout and kill.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;

use super::extract::{Object, Owned};
use super::views::{Connection, Detail};
use super::{ApiError, Shared};

const CONNECT_TIMEOUT_SECONDS: u32 = 300;
const REFRESH_SECONDS: u32 = 15;

pub async fn get(app: Shared, Owned(sandbox): Owned) -> Json<Detail> {
    Json(Detail::of(&sandbox.record(), &app.domain))
}

pub async fn kill(Owned(sandbox): Owned) -> Result<StatusCode, ApiError> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B's `memory` says how to resume, so for a running sandbox it means nothing.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

pub async fn connect(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Connect>,
) -> Result<Json<Connection>, ApiError> {
    let record = sandbox.record();
    if body.cpu_count.is_some_and(|cpus| cpus != record.cpus)
        || body.memory_mb.is_some_and(|mib| mib != record.memory_mib)
    {
        return Err(ApiError::unsupported("changing a sandbox's cpuCount or memoryMB"));
    }
    sandbox
        .end_no_sooner_than(app.engine.deadline(body.timeout.unwrap_or(CONNECT_TIMEOUT_SECONDS))?)
        .await?;
    Ok(Json(Connection::of(&record, &app.domain)))
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Timeout>,
) -> Result<StatusCode, ApiError> {
    sandbox.end_at(app.engine.deadline(body.timeout)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Refresh {
    duration: Option<u32>,
}

pub async fn refresh(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Refresh>,
) -> Result<StatusCode, ApiError> {
    sandbox
        .end_no_sooner_than(app.engine.deadline(body.duration.unwrap_or(REFRESH_SECONDS))?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
