//! Which sandbox and port a request is for.

use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use guest_protocol::{ENVD_PORT, SignedUrl};
use sandboxd_api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};

use super::signed;
use crate::app::App;
use crate::error::ApiError;

const MAX_ID_BYTES: usize = 64;

/// What a request says that it is for.
#[derive(Debug)]
pub enum Destination {
    Api,
    Port(Target),
    /// A file in whichever sandbox has signed the URL.
    Signed(SignedUrl),
}

/// The same, once a signed URL's sandbox has been looked for. It is none for the API.
pub type Resolved = Result<Option<Target>, ApiError>;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub id: String,
    pub port: u16,
    /// Whether the reply will seem, to a browser, to come from the API.
    pub on_api_host: bool,
}

impl Destination {
    pub fn of(app: &App, parts: &Parts) -> Result<Self, ApiError> {
        let headers = &parts.headers;
        let host = text(headers, header::HOST.as_str()).unwrap_or_default();
        if let Some(target) = Target::from_host(host, &app.domain)? {
            return Ok(Self::Port(target));
        }
        if let Some(id) = text(headers, SANDBOX_ID_HEADER) {
            let port = text(headers, SANDBOX_PORT_HEADER).map_or(Ok(ENVD_PORT), port)?;
            return Target::new(id, port, true).map(Self::Port);
        }
        if parts.uri.path() == "/files" {
            return signed::parse(&parts.uri).map(Self::Signed);
        }
        // A reply that a guest gave on the API's host has the origin `null`.
        let is_guests = |origin: &str| {
            origin
                .split_once("://")
                .is_none_or(|(_, host)| !matches!(Target::from_host(host, &app.domain), Ok(None)))
        };
        if text(headers, header::ORIGIN.as_str()).is_some_and(is_guests) {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "a sandbox's pages may not call the API",
            ));
        }
        Ok(Self::Api)
    }
}

impl Target {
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
