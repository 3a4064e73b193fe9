//! Links with which a person opens a sandbox's port in a browser.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewPreview {
    pub port: u16,
    /// How long the link works. The default is an hour, and the most is 30 days.
    pub ttl_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub url: String,
    /// Null if the sandbox's ports are public, so that the URL needs no signature.
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
}
