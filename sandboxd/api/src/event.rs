//! The record of what has happened, which outlasts a sandbox.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub id: String,
    /// The version of E2B's format, `v2`.
    pub version: String,
    /// Such as `sandbox.lifecycle.created`.
    #[serde(rename = "type")]
    pub kind: String,
    pub timestamp: Timestamp,
    /// The second word of its type.
    pub event_category: String,
    #[schema(value_type = Object)]
    pub event_data: Value,
    /// Empty if it is about no sandbox.
    pub sandbox_id: String,
    /// The same as `sandboxId`.
    pub sandbox_execution_id: String,
    /// These two are empty, except in the category `lifecycle`.
    pub sandbox_template_id: String,
    pub sandbox_build_id: String,
    pub sandbox_team_id: String,
    /// The API key that has asked for it, if any has.
    #[schema(required)]
    pub key: Option<EventKey>,
    /// What has happened, in one line for people.
    pub summary: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct EventKey {
    pub id: String,
    /// The name that it had then.
    pub name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct EventFilter {
    /// A sandbox's whole id.
    pub sandbox: Option<String>,
    /// Types and categories, with commas between them.
    pub types: Option<String>,
    pub since: Option<Timestamp>,
    /// By time. The default is `asc`.
    #[param(inline)]
    pub order: Option<crate::SortOrder>,
}

/// E2B's routes also take `types`, once for each type. Their default is the category `lifecycle`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct EventWindow {
    pub offset: Option<u32>,
    /// From 1 to 100. The default is 10.
    pub limit: Option<u32>,
    pub order_asc: Option<bool>,
}

/// A sandbox that may have ended.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxRun {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub started_at: Timestamp,
    #[schema(required)]
    pub stopped_at: Option<Timestamp>,
    /// Why it has ended.
    #[schema(required)]
    pub reason: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub metadata: std::collections::BTreeMap<String, String>,
    /// Both are false, since a sandbox whose events have expired is not found.
    pub retention_expired: bool,
    pub events_retention_expired: bool,
}
