//! Pause, connect, resume and resize, and how long a paused sandbox is kept.

use axum::http::StatusCode;
use sandboxd_api::{Connect, Connection, Pause, Resize, SetRetention};
use sandboxd_store::Keep;

use super::views;
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Caller, Object, Owned, Shared};
use crate::reply::{Connected, Created, Empty, JsonWith, NoContent, Result};

const CONNECT_TIMEOUT_SECONDS: u32 = 300;
const RESUME_TIMEOUT_SECONDS: u32 = 15;
/// From an hour to a hundred years, as on E2B.
const RETENTION_SECONDS: std::ops::RangeInclusive<u32> = 3600..=3_155_760_000;

pub async fn pause(Owned(sandbox): Owned, Object(body): Object<Pause>) -> Result<NoContent> {
    refuse_unknown(&body.unknown, "")?;
    let (keep, needs_healthy_guest) =
        (Keep::from_request(body.memory), body.require_healthy_guest != Some(false));
    sandbox.pause_with(sandboxd_sandbox::Pause { keep, needs_healthy_guest }).await?;
    Ok(Empty)
}

pub async fn connect(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    Object(body): Object<Connect>,
) -> Result<Connected> {
    refuse_unknown(&body.unknown, "")?;
    let record = sandbox.record();
    // By E2B's contract, a size is for a resume, and a sandbox that runs keeps its own.
    let is_resized = record.seems_paused()
        && (body.cpu_count.is_some_and(|cpus| cpus != record.cpus)
            || body.memory_mb.is_some_and(|mib| mib != record.memory_mib));
    if is_resized && body.memory != Some(false) {
        return Err(ApiError::bad_request(
            "another cpuCount or memoryMB needs a boot, which ends the sandbox's processes; ask for \
             the action 'reboot' (memory: false), or use `sandboxd resize`",
        ));
    } else if is_resized {
        let (cpus, memory_mib) = (body.cpu_count, body.memory_mb);
        let size = sandboxd_templates::Resize { cpus, memory_mib, disk_mib: None };
        app.scheduler.resize(&app.templates, &sandbox, size).await?;
    }
    let connect = sandboxd_sandbox::Connect {
        timeout_seconds: body.timeout.unwrap_or(CONNECT_TIMEOUT_SECONDS),
        own_timeout: body.own_timeout,
        keep: Keep::from_request(body.memory),
    };
    let has_resumed = sandbox.connect(connect).await? || is_resized;
    Ok(Connected {
        connection: views::connection(&sandbox.record(), &app, &caller.key),
        has_resumed,
    })
}

/// The old route, which refuses a sandbox that runs.
pub async fn resume(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    Object(mut body): Object<Connect>,
) -> Result<Created<Connection>> {
    let record = sandbox.record();
    if !record.seems_paused() {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            format!("sandbox {} is already running", record.id),
        ));
    }
    body.timeout.get_or_insert(RESUME_TIMEOUT_SECONDS);
    Ok(JsonWith(connect(app, caller, Owned(sandbox), Object(body)).await?.connection))
}

pub async fn resize(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Resize>,
) -> Result<NoContent> {
    let Resize { cpu_count: cpus, memory_mb: memory_mib, disk_size_mb: disk_mib } = body;
    let size = sandboxd_templates::Resize { cpus, memory_mib, disk_mib };
    app.scheduler.resize(&app.templates, &sandbox, size).await?;
    Ok(Empty)
}

pub async fn set_retention(
    Owned(sandbox): Owned,
    Object(body): Object<SetRetention>,
) -> Result<NoContent> {
    refuse_unknown(&body.unknown, "")?;
    let seconds = check_retention(body.paused_retention_seconds)?;
    sandbox.edit_spec(move |spec| spec.retention_seconds = seconds).await?;
    Ok(Empty)
}

pub fn check_retention(seconds: Option<u32>) -> Result<Option<u32>> {
    if seconds.is_some_and(|seconds| !RETENTION_SECONDS.contains(&seconds)) {
        return Err(ApiError::bad_request(
            "pausedRetentionSeconds must be from 3600 (an hour) to 100 years, or null",
        ));
    }
    Ok(seconds)
}
