//! One sandbox: get, timeout and kill.

use axum::Json;
use sandboxd_api::{Refresh, SandboxDetail, SetTimeout};

use super::durable::Durable;
use super::views;
use crate::error::refuse_unknown;
use crate::extract::{Object, Owned, Shared};
use crate::reply::{Empty, NoContent, Result};

const REFRESH_SECONDS: u32 = 15;

pub async fn get(app: Shared, Owned(sandbox): Owned) -> Result<Json<SandboxDetail>> {
    let record = sandbox.record();
    let durable = Durable::among_sandboxes(&app, std::slice::from_ref(&record)).await?;
    Ok(Json(views::detail(&record, &app.domain, &durable)))
}

pub async fn kill(Owned(sandbox): Owned) -> Result<NoContent> {
    sandbox.kill().await?;
    Ok(Empty)
}

pub async fn set_timeout(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<SetTimeout>,
) -> Result<NoContent> {
    refuse_unknown(&body.unknown, "")?;
    sandbox.end_at(app.admission.deadline(body.timeout)?).await?;
    Ok(Empty)
}

pub async fn refresh(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<Refresh>,
) -> Result<NoContent> {
    refuse_unknown(&body.unknown, "")?;
    sandbox
        .end_no_sooner_than(app.admission.deadline(body.duration.unwrap_or(REFRESH_SECONDS))?)
        .await?;
    Ok(Empty)
}
