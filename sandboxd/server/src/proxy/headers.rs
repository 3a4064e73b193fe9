//! What the proxy changes in the headers that pass through it.

use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use guest_protocol::ENVD_PORT;
use sandboxd_api::TRAFFIC_TOKEN_HEADER;

use super::target::Target;
use crate::headers::{HOPS_HEADER, TRIED_HEADER};

/// These concern one connection, not the message.
const HOP_BY_HOP: &[&str] =
    &["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];

/// With these, a guest's reply could change what a browser holds for the API's host.
const ORIGIN_WIDE: &[&str] = &[
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "service-worker-allowed",
    "set-cookie",
    "strict-transport-security",
];

pub fn for_guest(headers: &mut HeaderMap, target: &Target, mask: Option<&str>) {
    remove_hop_by_hop(headers, true);
    for name in [TRAFFIC_TOKEN_HEADER, HOPS_HEADER, TRIED_HEADER] {
        headers.remove(name);
    }
    if target.on_api_host {
        // Credentials for the API. On a sandbox's own host they are meant for what runs in it.
        headers.remove("x-api-key");
        headers.remove(header::COOKIE);
    }
    let mask = mask.filter(|_| target.port != ENVD_PORT);
    if let Some(Ok(masked)) =
        mask.map(|mask| HeaderValue::try_from(mask.replace("${PORT}", &target.port.to_string())))
        && let Some(original) = headers.insert(header::HOST, masked)
    {
        headers.insert("x-forwarded-host", original);
    }
}

pub fn for_client(headers: &mut HeaderMap, target: &Target, is_upgrade: bool) {
    remove_hop_by_hop(headers, is_upgrade);
    if target.on_api_host {
        for name in ORIGIN_WIDE {
            headers.remove(*name);
        }
        headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        // The URL is one of the API's, and a cache would serve the guest's reply for it.
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| keep_upgrade).cloned();
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    let listed: Vec<_> =
        listed.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    for name in listed.iter().map(HeaderName::as_str).chain(HOP_BY_HOP.iter().copied()) {
        headers.remove(name);
    }
    // A length beside chunks is a lie that the next hop might believe.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    if let Some(protocol) = upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, protocol);
    }
}
