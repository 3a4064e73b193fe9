//! The files of a build's COPY steps. E2B's clients send them with no key, so the URL is signed.

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::secrets_match;
use sandboxd_api::UploadLink;
use sandboxd_store::{TeamId, now};

use crate::app::App;
use crate::error::ApiError;
use crate::extract::{Caller, Id, Origin, Shared};
use crate::reply::{Created, Empty, JsonWith, Result};

const LINK_SECONDS: i64 = 3600;
const CHUNK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

pub async fn link(
    app: Shared,
    Caller { team, key }: Caller,
    Id((_, hash)): Id<(String, String)>,
    Origin(origin): Origin,
) -> Result<Created<UploadLink>> {
    if hash.len() > 128 || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(ApiError::bad_request("a hash of files has up to 128 letters and digits"));
    }
    let claim = format!("{}.{hash}.{}.{}", team.as_str(), now().as_second() + LINK_SECONDS, key.id);
    let url = format!("{origin}/sandboxd/v1/uploads/{claim}.{}", sign(&app, &claim));
    Ok(JsonWith(UploadLink { present: app.builds.cache().has_upload(&team, &hash).await?, url }))
}

pub async fn receive(
    app: Shared,
    Id(token): Id<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<Empty<200>> {
    let (team, hash) = signed_upload(&app, &token).ok_or_else(|| {
        ApiError::new(
            StatusCode::FORBIDDEN,
            "this upload URL is not valid, or no longer; ask for a new one",
        )
    })?;
    let stated =
        headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    let chunks = futures_util::stream::try_unfold(body.into_data_stream(), async |mut chunks| {
        anyhow::Ok(
            tokio::time::timeout(CHUNK_TIMEOUT, chunks.try_next())
                .await??
                .map(|chunk| (chunk, chunks)),
        )
    });
    app.builds.cache().upload(&team, hash, stated.unwrap_or(0), chunks.boxed()).await?;
    Ok(Empty)
}

/// The team and the hash that an upload's token names, if it is valid.
pub fn signed_upload<'a>(app: &App, token: &'a str) -> Option<(TeamId, &'a str)> {
    let (claim, signature) = token.rsplit_once('.')?;
    let [team, hash, expiry, key] = claim.split('.').collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_valid = secrets_match(signature.as_bytes(), sign(app, claim).as_bytes())
        && expiry.parse().is_ok_and(|expiry| now().as_second() <= expiry);
    let (team, keys) = (team.to_owned().into(), app.keys.table());
    (is_valid && keys.by_id(&team, key).is_some() && keys.admit(&team).is_some())
        .then_some((team, hash))
}

fn sign(app: &App, claim: &str) -> String {
    blake3::keyed_hash(&app.signing_key, claim.as_bytes()).to_string()
}
