//! Lets a request with an `Idempotency-Key` take effect once, whichever node its repeats reach.

use std::time::Duration;

use sandboxd_common::Error;
use sandboxd_events::{asker, with_asker};
use sandboxd_store::{EarlierRequest, TeamId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::extract::{IdempotencyKey, Shared};
use crate::reply::Result;

const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// A key is free again this long after the daemon that had its request has died.
const LEASE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// `request` must have all that tells one request from another. One that fails may be tried again.
pub async fn once<T: Serialize + DeserializeOwned + Send + 'static>(
    app: Shared,
    team: TeamId,
    IdempotencyKey(key): IdempotencyKey,
    request: serde_json::Value,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let work = Box::pin(work);
    let Some(key) = key else {
        return work.await;
    };
    let (digest, began) = (guest_image::digest(&[request.to_string().as_bytes()]), Instant::now());
    while let Some(earlier) = app.store.claim_request(&team, &key, &digest, now() + LEASE).await? {
        match earlier {
            _ if earlier.digest != digest => {
                let message =
                    format!("the Idempotency-Key '{key}' was used for a different request");
                return Err(Error::Conflict(message).into());
            }
            EarlierRequest { answer: Some(json), .. } => {
                return Ok(serde_json::from_str(&json).map_err(anyhow::Error::new)?);
            }
            _ if began.elapsed() > LEASE => {
                let message = "a request with this Idempotency-Key is still under way";
                return Err(Error::Busy(message.into()).into());
            }
            _ => sleep(POLL_INTERVAL).await,
        }
    }
    // It goes on if the caller hangs up, since the caller can ask for the answer again.
    let run = async move {
        let renew = async {
            loop {
                sleep(LEASE / 3).await;
                let _ = app.store.update_request(&team, &key, None, now() + LEASE).await;
            }
        };
        let done = tokio::select! {
            done = work => done,
            never = renew => never,
        };
        let answer = done.as_ref().ok().and_then(|it| serde_json::to_string(it).ok());
        let until = now() + if answer.is_some() { KEPT_FOR } else { Duration::ZERO };
        if let Err(error) = app.store.update_request(&team, &key, answer, until).await {
            tracing::warn!("keeping the answer for an Idempotency-Key: {error}");
        }
        done
    };
    tokio::spawn(with_asker(asker(), run)).await.map_err(Error::from)?
}
