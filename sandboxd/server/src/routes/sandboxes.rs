//! One sandbox: get, timeout, labels and kill.

use axum::Json;
use sandboxd_api::{ChangeMetadata, Refresh, SandboxDetail, SetTimeout};
use sandboxd_common::Error;

use super::durable::Durable;
use super::views;
use crate::error::refuse_unknown;
use crate::extract::{Caller, Object, Owned, Shared};
use crate::reply::{Empty, NoContent, Result};

const REFRESH_SECONDS: u32 = 15;

pub async fn get(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
) -> Result<Json<SandboxDetail>> {
    let record = sandbox.record();
    let durable = Durable::among_sandboxes(&app, std::slice::from_ref(&record)).await?;
    Ok(Json(views::detail(&record, &app, &caller.key, &durable)))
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

pub async fn change_metadata(
    Owned(sandbox): Owned,
    Object(body): Object<ChangeMetadata>,
) -> Result<NoContent> {
    let change = sandbox.try_edit_spec(|spec| {
        let changed = sandboxd_api::change_metadata(&spec.metadata, body.metadata);
        spec.metadata = changed.map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(())
    });
    change.await?;
    Ok(Empty)
}
