//! Authorizes an upload or a download, either by the access token or by a signed URL.

use axum::extract::Query;
use axum::http::request::Parts;
use guest_protocol::{Access, SignedUrl, TOKEN_HEADER};

use super::auth::authorize;
use crate::agent::Agent;
use crate::error::{Code, Error, blocking};
use crate::users::User;

/// Returns the request's user, and its `path` parameter if it has one.
pub async fn authorize_transfer(
    agent: &Agent,
    request: &Parts,
    access: Access,
) -> Result<(User, Option<String>), Error> {
    let Query(url) = Query::<SignedUrl>::try_from_uri(&request.uri)
        .map_err(|error| Error::invalid(error.body_text()))?;
    let identity = agent.identity()?;
    match &identity.access_token {
        Some(token) if url.signature.is_some() && !request.headers.contains_key(TOKEN_HEADER) => {
            if !url.is_signed_by(token, access) {
                return Err(Error::new(Code::Unauthenticated, "invalid signature"));
            }
            let now = jiff::Timestamp::now().as_second();
            if url.signature_expiration.is_some_and(|expiry| expiry < now) {
                return Err(Error::new(Code::Unauthenticated, "signature is already expired"));
            }
        }
        _ => drop(authorize(agent, &request.headers)?),
    }
    let user = blocking(move || User::find(url.username.as_deref(), &identity)).await?;
    Ok((user, url.path.filter(|path| !path.is_empty())))
}
