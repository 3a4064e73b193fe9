//! The daemon's side of a cluster: any node takes any request, and passes it to the one that must
//! answer.

mod identity;
mod peer;
mod relay;
mod route;

pub use self::identity::{Identity, import};
pub use self::peer::router as peer_router;
pub use self::relay::{Owners, ask_team_nodes};
pub use self::route::route;

/// In a request, the node that is asked for. In an answer, the one that gave it.
pub const NODE_HEADER: &str = "sandboxd-node";
/// Each request that a node passes on has this, and none of a node's own calls has. So no client
/// reaches those.
pub const HOPS_HEADER: &str = "sandboxd-hops";
/// The nodes that have passed on a paused sandbox for this request.
pub const TRIED_HEADER: &str = "sandboxd-tried";

pub fn pin(headers: &axum::http::HeaderMap) -> Option<String> {
    let text = String::from_utf8_lossy(headers.get(NODE_HEADER)?.as_bytes());
    Some(text.to_ascii_lowercase())
}
