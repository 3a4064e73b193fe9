//! The quotas of the caller's team.

use axum::Json;
use sandboxd_api::{Quota, Quotas};

use crate::extract::{Shared, Team};
use crate::reply::Result;

pub async fn get(app: Shared, Team(team): Team) -> Result<Json<Quotas>> {
    let uses = app.admission.quota_uses(&team).await?;
    let [sandboxes, cpus, memory_mb, storage_bytes, variants] =
        uses.map(|it| Quota { used: it.used, limit: it.limit });
    Ok(Json(Quotas { sandboxes, cpus, memory_mb, storage_bytes, variants }))
}
