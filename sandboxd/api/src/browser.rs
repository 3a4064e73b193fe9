//! A sandbox's browser.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::UnknownFields;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OpenBrowser {
    /// Whether its browser serves no other sandbox. By default that stays as it was.
    pub dedicated: Option<bool>,
    /// Ends all its earlier URLs, and their connections.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoke: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// The URLs need no key, and last as long as the sandbox, unless they are revoked.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrowserEndpoint {
    pub cdp_url: String,
    pub http_url: String,
    /// Like `cdpUrl`, but a client can only list the tabs and get their pictures.
    #[serde(default)]
    pub watch_url: String,
    pub dedicated: bool,
}

/// One step of the agents' `browser` tool, in its current tab.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BrowserAction {
    pub action: BrowserActionKind,
    /// For `open`.
    #[serde(default)]
    pub url: String,
    /// For `click` and `type`: a number from a listing.
    #[serde(default)]
    pub element: u32,
    /// For `type`: the field's new text, or the option to choose.
    #[serde(default)]
    pub text: String,
    /// For `type`: whether to press Enter afterwards.
    #[serde(default)]
    pub submit: bool,
    /// For `switch`, from 1.
    #[serde(default)]
    pub tab: u32,
    /// Which part of a long listing, from 1.
    #[serde(default = "first")]
    pub part: u32,
}

fn first() -> u32 {
    1
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BrowserActionKind {
    Open,
    Read,
    Click,
    Type,
    Back,
    Switch,
    Close,
    Screenshot,
}

/// What the tab shows after an action. It comes from the page, so it can't be trusted.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BrowserView {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// A screenshot, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jpeg: Option<String>,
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
