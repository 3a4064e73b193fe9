//! The requests and answers of the HTTP API, which is E2B's with some additions.
//!
//! The server and the Rust client both use these types, and the OpenAPI file is generated from
//! them, so their comments are also the API's documentation. E2B's clients fail on a missing key
//! even where its value is null, so an answer leaves a field out only where they allow that.

mod browser;
mod build;
mod dockerfile;
mod error;
mod event;
mod history;
mod image;
mod lifecycle;
mod logs;
mod metadata;
mod metrics;
mod network;
mod operator;
mod paging;
mod preview;
mod quotas;
mod sandbox;
mod secret;
mod snapshot;
mod team;
mod template;
mod tunnel;
mod unknown;
mod variables;
mod volume;
mod webhook;

pub use browser::*;
pub use build::*;
pub use dockerfile::*;
pub use error::*;
pub use event::*;
pub use history::*;
pub use image::*;
pub use lifecycle::*;
pub use logs::*;
pub use metadata::*;
pub use metrics::*;
pub use network::*;
pub use operator::*;
pub use paging::*;
pub use preview::*;
pub use quotas::*;
pub use sandbox::*;
pub use secret::*;
pub use snapshot::*;
pub use team::*;
pub use template::*;
pub use tunnel::*;
pub use unknown::*;
pub use variables::*;
pub use volume::*;
pub use webhook::*;

pub const API_KEY_HEADER: &str = "x-api-key";
pub const IDEMPOTENCY_KEY_HEADER: &str = "idempotency-key";
/// These two send a request to a port of a sandbox, and not to the API.
pub const SANDBOX_ID_HEADER: &str = "e2b-sandbox-id";
pub const SANDBOX_PORT_HEADER: &str = "e2b-sandbox-port";
/// The ports of a sandbox that is not public need this.
pub const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
/// Says that a command only reads files. It may then run on a copy of a paused sandbox's disk, and
/// is no step of a history.
pub const READS_ONLY_HEADER: &str = "sandboxd-reads-only";
