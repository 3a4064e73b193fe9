//! A sandbox's log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct LogFilter {
    /// Where the page starts, in Unix milliseconds. The route without `/v2` calls it `start`.
    #[serde(alias = "start")]
    pub cursor: Option<i64>,
    /// At most 1,000, which is the default.
    pub limit: Option<usize>,
    #[param(inline)]
    pub direction: Option<Direction>,
    /// The lowest level that is shown.
    #[param(inline)]
    pub level: Option<Level>,
    /// Text that the message must contain.
    pub search: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    pub timestamp: Timestamp,
    pub level: Level,
    pub message: String,
    pub fields: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Logs {
    pub logs: Vec<LogEntry>,
}

/// The log in the form that E2B's CLI reads.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogsV1 {
    pub logs: Vec<LogLine>,
    pub log_entries: Vec<LogEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogLine {
    pub timestamp: Timestamp,
    /// A JSON object with the entry's fields, its level and its message.
    pub line: String,
}
