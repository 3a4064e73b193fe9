//! A sandbox's history, and the files that differ between two of its states.

use axum::Json;
use sandboxd_api::{Diff, DiffRequest, History};

use crate::extract::{Object, Owned, Shared};
use crate::reply::{Empty, NoContent, Result};

pub async fn get(app: Shared, Owned(sandbox): Owned) -> Result<Json<History>> {
    Ok(Json(app.scheduler.history(&sandbox).await?))
}

pub async fn start(app: Shared, Owned(sandbox): Owned) -> Result<NoContent> {
    app.scheduler.check_history()?;
    sandbox.start_history().await?;
    Ok(Empty)
}

pub async fn delete(Owned(sandbox): Owned) -> Result<NoContent> {
    sandbox.delete_history().await?;
    Ok(Empty)
}

pub async fn diff(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<DiffRequest>,
) -> Result<Json<Diff>> {
    Ok(Json(app.scheduler.diff(&sandbox, body).await?))
}
