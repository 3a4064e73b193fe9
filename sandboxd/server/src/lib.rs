//! The daemon's HTTP server.
//!
//! ```text
//! listener --> gate --> cluster --> dispatch --> routes    the API and the dashboard
//!     |         |          |            '------> proxy     a port of a sandbox
//!     '----> limits        '--> relay                      another node
//! ```
//!
//! `routes/mod.rs` has the table of all routes. The router, the OpenAPI file and a cluster's choice
//! of node all come from that table. `cluster/peer.rs` has the calls that only other nodes make.

mod app;
mod body;
mod cluster;
mod dispatch;
mod error;
mod extract;
mod gate;
mod headers;
mod keys;
mod limits;
mod listener;
mod openapi;
mod proxy;
mod reply;
mod routes;
mod table;
mod trace;

pub use app::App;
pub use keys::Keys;
pub use limits::{ClientLimits, Limiter};
pub use listener::{HTTP2, serve, serve_peers};
