//! The files of a volume. These routes take the volume's token, and no API key.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use futures_util::{TryStreamExt, stream};
use sandboxd_api::{NewVolumeEntry, VolumeEntry, VolumeEntryChanges, VolumeListing, VolumePath};
use sandboxd_common::Error;
use sandboxd_volumes::Content;

use crate::error::ApiError;
use crate::extract::{Object, OpenVolume, Params, Shared};
use crate::proxy::revocable;
use crate::reply::{Created, Download, Empty, JsonWith, NoContent, Result};

const CHUNK_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn stat(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<VolumePath>,
) -> Result<Json<VolumeEntry>> {
    Ok(Json(Content::at(&app.volumes, open.volume, &query.path).await?.stat().await?))
}

pub async fn change(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<VolumePath>,
    Object(changes): Object<VolumeEntryChanges>,
) -> Result<Json<VolumeEntry>> {
    Ok(Json(Content::at(&app.volumes, open.volume, &query.path).await?.change(changes).await?))
}

pub async fn remove(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<VolumePath>,
) -> Result<NoContent> {
    Content::at(&app.volumes, open.volume, &query.path).await?.remove().await?;
    Ok(Empty)
}

pub async fn list(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<VolumeListing>,
) -> Result<Json<Vec<VolumeEntry>>> {
    let folder = Content::at(&app.volumes, open.volume, &query.path).await?;
    Ok(Json(folder.list(query.depth.unwrap_or(1)).await?))
}

pub async fn make_folder(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<NewVolumeEntry>,
) -> Result<Created<VolumeEntry>> {
    let folder = Content::at(&app.volumes, open.volume, &query.path).await?;
    Ok(JsonWith(folder.make_folder(&query).await?))
}

pub async fn read(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<VolumePath>,
) -> Result<Download> {
    let (bytes, chunks) = Content::at(&app.volumes, open.volume, &query.path).await?.read().await?;
    Ok(Download { bytes, body: revocable(Body::from_stream(chunks), open.grant, ()) })
}

pub async fn write(
    app: Shared,
    open: OpenVolume,
    Params(query): Params<NewVolumeEntry>,
    body: Body,
) -> Result<Created<VolumeEntry>> {
    let chunks = stream::try_unfold(body.into_data_stream(), async |mut chunks| {
        let next = tokio::time::timeout(CHUNK_TIMEOUT, chunks.try_next()).await;
        let next = next.map_err(|_| Error::Invalid("the upload has stalled".into()))?;
        let next =
            next.map_err(|error| Error::Invalid(format!("the upload broke off: {error}")))?;
        Ok(next.map(|chunk| (chunk, chunks)))
    });
    let file = Content::at(&app.volumes, open.volume, &query.path).await?;
    tokio::select! {
        written = file.write(&query, Box::pin(chunks)) => Ok(JsonWith(written?)),
        () = open.grant.ended() => Err(ApiError::invalid_volume_token()),
    }
}
