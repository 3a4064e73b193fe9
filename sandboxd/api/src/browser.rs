//! A sandbox's browser.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::UnknownFields;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OpenBrowser {
    /// Whether its browser serves no other sandbox. By default that stays as it was.
    pub dedicated: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// The URLs need no key, and last as long as the sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrowserEndpoint {
    pub cdp_url: String,
    pub http_url: String,
    pub dedicated: bool,
}

/// The main fields of Chromium's `/json/version`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrowserVersion {
    #[serde(rename = "Browser")]
    pub browser: String,
    pub web_socket_debugger_url: String,
}

/// The main fields of an entry in Chromium's `/json/list`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrowserTab {
    pub id: String,
    pub r#type: String,
    pub url: String,
}
