//! The headers that the server adds to requests, and those that a cluster uses.

use axum::http::HeaderMap;

pub const FORWARDED_PROTO: &str = "x-forwarded-proto";
/// In a request, the node that should answer it. In an answer, the node that gave it.
pub const NODE_HEADER: &str = "sandboxd-node";
/// How often nodes have relayed a client's request. A node's own calls never have this header, so a
/// client can't reach the routes that only nodes may call.
pub const HOPS_HEADER: &str = "sandboxd-hops";
/// The nodes that have already passed a paused sandbox on during this request.
pub const TRIED_HEADER: &str = "sandboxd-tried";

pub fn requested_node(headers: &HeaderMap) -> Option<String> {
    let text = String::from_utf8_lossy(headers.get(NODE_HEADER)?.as_bytes());
    Some(text.to_ascii_lowercase())
}
