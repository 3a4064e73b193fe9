//! Links with which a person opens a sandbox's port in a browser.

use axum::Json;
use guest_protocol::ENVD_PORT;
use jiff::Timestamp;
use sandboxd_api::{NewPreview, Preview};
use sandboxd_store::now;

use crate::error::ApiError;
use crate::extract::{Caller, Object, Origin, Owned, Shared};
use crate::proxy::sign_preview;
use crate::reply::Result;

const USUAL_SECONDS: u32 = 3600;
const MAX_SECONDS: u32 = 30 * 24 * 3600;

pub async fn link(
    app: Shared,
    caller: Caller,
    Owned(sandbox): Owned,
    Origin(origin): Origin,
    Object(NewPreview { port, ttl_seconds }): Object<NewPreview>,
) -> Result<Json<Preview>> {
    if [0, ENVD_PORT].contains(&port) {
        return Err(ApiError::bad_request(format!(
            "port is from 1 to 65535, except {ENVD_PORT}, which the guest's agent uses"
        )));
    }
    let seconds = ttl_seconds.unwrap_or(USUAL_SECONDS);
    if !(1..=MAX_SECONDS).contains(&seconds) {
        return Err(ApiError::bad_request(format!(
            "a link lasts from a second to 30 days, so ttlSeconds is from 1 to {MAX_SECONDS}"
        )));
    }
    let (record, scheme) = (sandbox.record(), origin.split(':').next().unwrap_or_default());
    let url = format!("{scheme}://{port}-{}.{}/", record.id, app.domain);
    let Some(secret) = &record.traffic_token else {
        return Ok(Json(Preview { url, expires_at: None }));
    };
    let expires_at = Timestamp::from_second(now().as_second() + i64::from(seconds) + 1);
    let expires_at = expires_at.expect("it is within 30 days");
    let url = format!("{url}?{}", sign_preview(&caller.key, secret, port, expires_at));
    Ok(Json(Preview { url, expires_at: Some(expires_at) }))
}
