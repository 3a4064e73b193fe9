//! A signed URL on the API's host names no sandbox. It is for the one whose token has signed it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use guest_protocol::{ENVD_PORT, SignedUrl};
use sandboxd_common::Error;
use sandboxd_store::TeamId;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::target::Target;
use crate::app::App;
use crate::error::ApiError;
use crate::keys::{KeyTable, Signature};

const MAX_TEXT_BYTES: usize = 4096;
/// A search needs no key and hashes once for each sandbox, so all of them share one thread.
static SEARCHES: Semaphore = Semaphore::const_new(1);
/// Paused sandboxes may be many, so searches among them queue apart, for one batch at a time.
static PAUSED_SEARCHES: Semaphore = Semaphore::const_new(1);
const PAUSED_BATCH: u32 = 1000;
/// After this, a node asks the others, which have their running sandboxes without the database.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn parse(uri: &Uri) -> Result<SignedUrl, ApiError> {
    let Query(url) = Query::<SignedUrl>::try_from_uri(uri)
        .map_err(|error| ApiError::bad_request(error.body_text()))?;
    if url.signature.is_none() {
        return Err(ApiError::bad_request(
            "this URL names no sandbox: it needs a signature or the E2b-Sandbox-Id header",
        ));
    }
    if url.path.iter().chain(&url.username).map(String::len).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(ApiError::bad_request(format!(
            "a signed URL's path and user may have at most {MAX_TEXT_BYTES} bytes"
        )));
    }
    Ok(url)
}

/// Also returns how many tokens there were to try.
pub async fn find_signer(app: &App, url: SignedUrl) -> (Result<Target, ApiError>, usize) {
    let (is_signer, mut tried) = (Arc::new(SignerTest(app.keys.table(), Signature::of(&url))), 0);
    let found = match among_loaded(app, is_signer.clone(), &mut tried).await {
        Ok(None) => among_paused(app, is_signer, &mut tried).await,
        found => found,
    };
    let invalid =
        || ApiError::new(StatusCode::UNAUTHORIZED, "invalid signature, or its sandbox has ended");
    let id = found.map_err(ApiError::from).and_then(|id| id.ok_or_else(invalid));
    (id.map(|id| Target { id, port: ENVD_PORT, on_api_host: true }), tried)
}

struct SignerTest(Arc<KeyTable>, Signature);

impl SignerTest {
    fn fits(&self, team: &TeamId, secret: Option<&String>) -> bool {
        secret.is_some_and(|secret| self.0.check_signature(team, secret, &self.1).is_some())
    }
}

/// Searches the sandboxes that have tasks, as all that run do.
async fn among_loaded(
    app: &App,
    is_signer: Arc<SignerTest>,
    tried: &mut usize,
) -> Result<Option<String>, Error> {
    let (permit, all) = (SEARCHES.acquire().await, app.sandboxes.all());
    *tried += all.iter().map(|it| is_signer.0.tokens_of(&it.record().team)).sum::<usize>();
    let search = move || {
        let (_permit, mut records) = (permit, all.iter().map(|sandbox| sandbox.record()));
        let found = records.find(|it| is_signer.fits(&it.team, it.access_token.as_ref()));
        found.map(|record| record.id.clone())
    };
    Ok(spawn_blocking(search).await?)
}

async fn among_paused(
    app: &App,
    is_signer: Arc<SignerTest>,
    tried: &mut usize,
) -> Result<Option<String>, Error> {
    let mut after = String::new();
    loop {
        let (permit, is_signer) = (PAUSED_SEARCHES.acquire().await, is_signer.clone());
        let read = app.store.paused_tokens(&after, PAUSED_BATCH);
        let batch = match app.node {
            None => read.await?,
            Some(_) => {
                timeout(DATABASE_TIMEOUT, read).await.ok().and_then(Result::ok).unwrap_or_default()
            }
        };
        let Some((last, ..)) = batch.last() else {
            // Another request may have resumed it since the first search.
            drop(permit);
            return among_loaded(app, is_signer, tried).await;
        };
        after = last.clone();
        *tried += batch.iter().map(|(_, team, _)| is_signer.0.tokens_of(team)).sum::<usize>();
        let search = move || {
            let _permit = permit;
            batch.into_iter().find(|(_, team, secret)| is_signer.fits(team, secret.as_ref()))
        };
        if let Some((id, ..)) = spawn_blocking(search).await? {
            return Ok(Some(id));
        }
    }
}
