//! One sandbox: get, timeout and kill.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;

use super::durable::Durable;
use super::extract::{Object, Owned};
use super::unbuilt::Others;
use super::views::Detail;
use super::{ApiError, Shared};

const REFRESH_SECONDS: u32 = 15;

pub async fn get(app: Shared, Owned(sandbox): Owned) -> Result<Json<Detail>, ApiError> {
    let record = sandbox.record();
    let durable = Durable::among_sandboxes(&app, std::slice::from_ref(&record)).await?;
    Ok(Json(Detail::of(&record, &app.domain, &durable)))
}

pub async fn kill(Owned(sandbox): Owned) -> Result<StatusCode, ApiError> {
    sandbox.kill().await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
    #[serde(flatten)]
    others: Others,
}

pub async fn set_timeout(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Timeout>,
) -> Result<StatusCode, ApiError> {
    body.others.refuse_any_in_use("")?;
    sandbox.end_at(app.engine.deadline(body.timeout)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Refresh {
    duration: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn refresh(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Refresh>,
) -> Result<StatusCode, ApiError> {
    body.others.refuse_any_in_use("")?;
    sandbox
        .end_no_sooner_than(app.engine.deadline(body.duration.unwrap_or(REFRESH_SECONDS))?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
