//! Which sandbox and port a request is for.

use axum::extract::{Query, Request};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use guest_protocol::{Access, ENVD_PORT, SignedUrl};
use sandboxd_api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};

use crate::app::App;
use crate::error::ApiError;

const MAX_ID_BYTES: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Target {
    pub id: String,
    pub port: u16,
    /// Whether the reply will seem, to a browser, to come from the API.
    pub on_api_host: bool,
}

impl Target {
    /// None for a request to the API.
    pub fn of(app: &App, request: &Request) -> Result<Option<Self>, ApiError> {
        let headers = request.headers();
        let host = text(headers, header::HOST.as_str()).unwrap_or_default();
        if let Some(target) = Self::from_host(host, &app.domain)? {
            return Ok(Some(target));
        }
        if let Some(id) = text(headers, SANDBOX_ID_HEADER) {
            let port = text(headers, SANDBOX_PORT_HEADER).map_or(Ok(ENVD_PORT), port)?;
            return Self::new(id, port, true).map(Some);
        }
        if request.uri().path() == "/files" {
            return Self::from_signature(app, request).map(Some);
        }
        // A reply that a guest gave on the API's host has the origin `null`.
        let is_guests = |origin: &str| {
            origin
                .split_once("://")
                .is_none_or(|(_, host)| !matches!(Self::from_host(host, &app.domain), Ok(None)))
        };
        if text(headers, header::ORIGIN.as_str()).is_some_and(is_guests) {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "a sandbox's pages may not call the API",
            ));
        }
        Ok(None)
    }

    fn new(id: &str, port: u16, on_api_host: bool) -> Result<Self, ApiError> {
        let is_valid = (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !is_valid {
            return Err(ApiError::bad_request("a sandbox's id has only letters and digits"));
        }
        Ok(Self { id: id.to_ascii_lowercase(), port, on_api_host })
    }

    /// `<port>-<id>.<domain>`, at whichever TCP port the client came in.
    fn from_host(host: &str, domain: &str) -> Result<Option<Self>, ApiError> {
        let name = |text: &str| {
            Some(text.parse::<Authority>().ok()?.host().trim_end_matches('.').to_ascii_lowercase())
        };
        let (Some(host), Some(domain)) = (name(host), name(domain)) else {
            return Ok(None);
        };
        let label =
            host.split_once('.').filter(|(_, rest)| *rest == domain).map(|(label, _)| label);
        match label.and_then(|label| label.split_once('-')) {
            Some((digits, id)) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                Self::new(id, port(digits)?, false).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A signed URL on the API's host names no sandbox. It is for the one whose token signed it.
    pub fn from_signature(app: &App, request: &Request) -> Result<Self, ApiError> {
        let Query(url) = Query::<SignedUrl>::try_from_uri(request.uri())
            .map_err(|error| ApiError::bad_request(error.body_text()))?;
        if url.signature.is_none() {
            return Err(ApiError::bad_request(
                "this URL names no sandbox: it needs a signature or the E2b-Sandbox-Id header",
            ));
        }
        // This hashes once for each sandbox, and needs no key, so the work is kept small.
        if url.path.iter().chain(&url.username).map(String::len).sum::<usize>() > 4096 {
            return Err(ApiError::bad_request(
                "a signed URL's path and user may have at most 4096 bytes",
            ));
        }
        let signed = |token: &String| is_signed(&url, token);
        let mut records = app.sandboxes.all().into_iter().map(|sandbox| sandbox.record());
        match records.find(|record| record.access_token.as_ref().is_some_and(signed)) {
            Some(record) => Self::new(&record.id, ENVD_PORT, true),
            None => Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid signature, or its sandbox has ended",
            )),
        }
    }
}

/// For reading or for writing. A browser's preflight doesn't say which; the agent checks that.
pub fn is_signed(url: &SignedUrl, token: &str) -> bool {
    [Access::Read, Access::Write].iter().any(|&access| url.is_signed_by(token, access))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn port(text: &str) -> Result<u16, ApiError> {
    let port = text.parse().ok().filter(|&port| port > 0);
    port.ok_or_else(|| ApiError::bad_request("a sandbox's port is a number from 1 to 65535"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const DOMAIN: &str = "sbx.localhost:3000";

    #[test]
    fn other_hosts_are_the_apis() {
        for host in [
            "",
            "127.0.0.1:3000",
            "[::1]",
            "api.sbx.localhost",
            "my-api.sbx.localhost",
            "80-a.b.sbx.localhost",
            "80-a.evil.org",
        ] {
            assert_eq!(Target::from_host(host, DOMAIN).unwrap(), None, "{host}");
        }
        for host in [
            "0-a.sbx.localhost",
            "65536-a.sbx.localhost",
            "80-.sbx.localhost",
            "80-a-b.sbx.localhost",
        ] {
            assert!(Target::from_host(host, DOMAIN).is_err(), "{host}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_sandboxs_host_is_read_in_any_case_and_at_any_port(
            port in 1..=u16::MAX,
            id in "[a-zA-Z0-9]{1,30}",
            end in "\\.?(:443)?",
        ) {
            let target =
                Target::from_host(&format!("{port}-{id}.SBX.localhost{end}"), DOMAIN).unwrap();
            prop_assert_eq!(
                target,
                Some(Target { id: id.to_lowercase(), port, on_api_host: false })
            );
        }
    }
}
