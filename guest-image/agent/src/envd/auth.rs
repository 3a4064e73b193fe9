//! Checks that a request carries the sandbox's access token.

use std::sync::Arc;

use axum::http::HeaderMap;
use guest_protocol::{Identity, TOKEN_HEADER, secrets_match};

use crate::agent::Agent;
use crate::error::{Code, Error};

/// Returns the sandbox's identity if the request carries its token, or if it has no token.
pub fn authorize(agent: &Agent, headers: &HeaderMap) -> Result<Arc<Identity>, Error> {
    let identity = agent.identity()?;
    let refuse = |why| Err(Error::new(Code::Unauthenticated, why));
    match (&identity.access_token, headers.get(TOKEN_HEADER)) {
        (None, _) => Ok(identity),
        (Some(token), Some(given)) if secrets_match(given.as_bytes(), token.as_bytes()) => {
            Ok(identity)
        }
        (Some(_), Some(_)) => refuse("the X-Access-Token header is not this sandbox's token"),
        (Some(_), None) => refuse("this sandbox needs its token in the X-Access-Token header"),
    }
}
