//! A team's volumes.

use axum::Json;
use sandboxd_api::{NewVolume, Volume, VolumeAndToken};
use sandboxd_store::VolumeRecord;

use crate::error::refuse_unknown;
use crate::extract::{Caller, Id, Object, Shared, Team};
use crate::keys::Key;
use crate::reply::{Created, Empty, JsonWith, NoContent, Result};

pub async fn create(
    app: Shared,
    Caller { team, key }: Caller,
    Object(body): Object<NewVolume>,
) -> Result<Created<VolumeAndToken>> {
    refuse_unknown(&body.unknown, "")?;
    Ok(JsonWith(with_token(app.volumes.create(&team, &body.name).await?, &key)))
}

pub async fn list(app: Shared, Team(team): Team) -> Result<Json<Vec<Volume>>> {
    Ok(Json(app.store.volumes(&team).await?.into_iter().map(view).collect()))
}

pub async fn get(app: Shared, caller: Caller, Id(id): Id) -> Result<Json<VolumeAndToken>> {
    Ok(Json(with_token(app.volumes.find(&caller.team, &id).await?, &caller.key)))
}

pub async fn delete(app: Shared, Team(team): Team, Id(id): Id) -> Result<NoContent> {
    app.volumes.delete(app.volumes.find(&team, &id).await?).await?;
    Ok(Empty)
}

pub async fn freeze(app: Shared, Team(team): Team, Id(id): Id) -> Result<Json<Volume>> {
    Ok(Json(view(app.volumes.freeze(app.volumes.find(&team, &id).await?).await?)))
}

fn view(record: VolumeRecord) -> Volume {
    Volume {
        used_bytes: record.stored_bytes(),
        volume_id: record.id,
        name: record.name,
        frozen: record.is_frozen,
        created_at: record.created_at,
    }
}

fn with_token(record: VolumeRecord, key: &Key) -> VolumeAndToken {
    VolumeAndToken { token: key.volume_token(&record.id), volume: view(record) }
}
