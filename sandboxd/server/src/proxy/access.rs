//! Decides whether a request may reach a sandbox's port, and exchanges its tokens for the secrets
//! that the guest knows.

use axum::extract::Query;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Uri};
use guest_protocol::{ENVD_PORT, INTERPRETER_PORT, SignedUrl, TOKEN_HEADER, secrets_match};
use sandboxd_api::TRAFFIC_TOKEN_HEADER;
use sandboxd_store::{SandboxRecord, now};

use super::target::Target;
use super::{preview, query};
use crate::app::App;
use crate::error::ApiError;
use crate::keys::{Grant, Signature};

/// Takes the place of a credential that the guest would accept, although it has been revoked.
const REVOKED: &str = "revoked";

pub struct Access {
    pub grant: Grant,
    /// Whether it may wake the sandbox. envd checks its token itself, but only once it runs.
    pub may_wake: bool,
    /// False if the guest will refuse it for want of a token.
    pub is_authorized: bool,
    /// For the reply, so that a page which a signed link has opened can load the rest.
    pub cookie: Option<HeaderValue>,
}

pub async fn authorize(
    app: &App,
    record: &SandboxRecord,
    target: &Target,
    parts: &mut Parts,
) -> Result<Access, ApiError> {
    let (keys, team) = (&app.keys, &record.team);
    let is_operator =
        parts.headers.get(TOKEN_HEADER).zip(record.access_token.as_ref()).is_some_and(
            |(given, secret)| keys.table().is_operators_token(secret, given.as_bytes()),
        );
    let grant = match is_operator {
        true => Grant::default(),
        false => keys.find(|table| table.admit(team)).await.ok_or_else(ApiError::suspended)?,
    };
    let mut access = Access { grant, may_wake: true, is_authorized: true, cookie: None };

    if let Some(secret) = record.traffic_token.as_ref().filter(|_| target.port != ENVD_PORT) {
        let by_token = match parts.headers.get(TRAFFIC_TOKEN_HEADER) {
            Some(given) => keys.check(team, secret, given.as_bytes()).await,
            None => None,
        };
        let by_link = preview::check(keys, team, secret, target, parts).await;
        let (grant, cookie) = match by_token {
            Some(grant) => (grant, None),
            None => by_link.map_err(|why| ApiError::new(StatusCode::FORBIDDEN, why))?,
        };
        (access.grant, access.cookie) = (access.grant.and(grant), cookie);
    }

    let takes_token = [ENVD_PORT, INTERPRETER_PORT].contains(&target.port);
    if let Some(secret) = record.access_token.as_ref().filter(|_| takes_token) {
        match exchange(app, record, secret, target, parts).await {
            Some(grant) => access.grant = access.grant.and(grant),
            None => (access.may_wake, access.is_authorized) = (target.port != ENVD_PORT, false),
        }
    }
    access.grant.key.clone().into_iter().for_each(sandboxd_events::note_asker);
    Ok(access)
}

/// A request with no valid token is passed on too, since the guest's refusal has the form that
/// clients expect.
async fn exchange(
    app: &App,
    record: &SandboxRecord,
    secret: &str,
    target: &Target,
    parts: &mut Parts,
) -> Option<Grant> {
    if let Some(given) = parts.headers.get(TOKEN_HEADER).cloned() {
        let grant = app.keys.check(&record.team, secret, given.as_bytes()).await;
        if grant.is_some() || secrets_match(given.as_bytes(), secret.as_bytes()) {
            let value = if grant.is_some() { secret } else { REVOKED };
            parts.headers.insert(TOKEN_HEADER, value.try_into().expect("it is plain"));
        } else {
            // The guest might read another than the first.
            parts.headers.insert(TOKEN_HEADER, given);
        }
        return grant;
    }
    let url = signed_url(&parts.uri).filter(|_| target.port == ENVD_PORT)?;
    let found = app.keys.check_signature(&record.team, secret, &url).await;
    if found.is_some() || Signature::of(&url).made_with(secret).is_some() {
        let signature = found.as_ref().map_or(REVOKED.into(), |(_, it)| url.sign(secret, *it));
        query::replace(&mut parts.uri, "signature", Some(&signature));
    }
    let has_expired = url.signature_expiration.is_some_and(|it| it < now().as_second());
    found.filter(|_| !has_expired).map(|(grant, _)| grant)
}

pub fn signed_url(uri: &Uri) -> Option<SignedUrl> {
    let Query(url) = Query::<SignedUrl>::try_from_uri(uri).ok()?;
    url.signature.is_some().then_some(url)
}
