//! A signed URL on the API's host names no sandbox. It is for the one whose token has signed it.

use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use guest_protocol::{Access, ENVD_PORT, SignedUrl};
use sandboxd_common::Error;
use tokio::sync::Semaphore;

use super::target::Target;
use crate::app::App;
use crate::error::ApiError;

const MAX_TEXT_BYTES: usize = 4096;
/// A search needs no key and hashes once for each sandbox, so all of them share one thread.
static SEARCHES: Semaphore = Semaphore::const_new(1);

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

/// Also returns how many sandboxes there were to try.
pub async fn find_signer(app: &App, url: SignedUrl) -> (Result<Target, ApiError>, usize) {
    let (permit, sandboxes) = (SEARCHES.acquire().await, app.sandboxes.clone());
    let search = move || {
        let (_permit, all, is_signer) = (permit, sandboxes.all(), signer_test(&url));
        let mut records = all.iter().map(|sandbox| sandbox.record());
        let found = records.find(|it| it.access_token.as_deref().is_some_and(&is_signer));
        (found.map(|record| record.id.clone()), all.len())
    };
    match tokio::task::spawn_blocking(search).await {
        Ok((Some(id), tried)) => (Ok(Target { id, port: ENVD_PORT, on_api_host: true }), tried),
        Ok((None, tried)) => {
            let message = "invalid signature, or its sandbox has ended";
            (Err(ApiError::new(StatusCode::UNAUTHORIZED, message)), tried)
        }
        Err(error) => (Err(Error::from(error).into()), 0),
    }
}

/// For reading or for writing. A browser's preflight doesn't say which; the agent checks that.
pub fn signer_test(url: &SignedUrl) -> impl Fn(&str) -> bool + use<> {
    let checkers = [Access::Read, Access::Write].map(|access| url.checker(access));
    move |token| checkers.iter().any(|check| check(token))
}
