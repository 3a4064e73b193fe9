//! A team, its API keys, and what it has used.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Team {
    #[serde(rename = "teamID")]
    pub team_id: String,
    pub name: String,
    /// Always empty, since only keys' hashes are kept.
    pub api_key: String,
    pub is_default: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyName {
    pub name: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiKey {
    pub id: String,
    pub name: String,
    /// Only the answer that makes it has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub mask: KeyMask,
    pub created_at: Timestamp,
    #[schema(required)]
    pub last_used: Option<Timestamp>,
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
    pub read_only: bool,
    pub admin: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct KeyMask {
    pub prefix: String,
    pub value_length: u32,
    pub masked_value_prefix: String,
    pub masked_value_suffix: String,
}

/// One minute of a team's sandboxes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TeamMetric {
    pub timestamp: Timestamp,
    pub timestamp_unix: i64,
    pub concurrent_sandboxes: u64,
    /// For each second.
    pub sandbox_start_rate: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct MaxMetricFilter {
    #[param(inline)]
    pub metric: MetricName,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MetricName {
    ConcurrentSandboxes,
    SandboxStartRate,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct MaxTeamMetric {
    pub timestamp: Timestamp,
    pub timestamp_unix: i64,
    pub value: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
pub struct UsageFilter {
    /// The default is 30 days ago.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// The default is `day`. Days and months are those of UTC.
    #[param(inline)]
    pub period: Option<UsagePeriod>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum UsagePeriod {
    Hour,
    #[default]
    Day,
    Month,
}

/// What a team has used in one period. A paused sandbox counts for nothing.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TeamUsage {
    pub team: String,
    pub start: Timestamp,
    pub sandboxes_started: u64,
    pub most_running: u64,
    pub sandbox_seconds: f64,
    /// These two count the sizes of its sandboxes, whether or not they were busy.
    pub vcpu_seconds: f64,
    #[serde(rename = "memoryGiBSeconds")]
    pub memory_gib_seconds: f64,
    /// These two count its outbound connections.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

/// With a header of the fields' names, unless there are no rows.
pub fn usage_as_csv(rows: &[TeamUsage]) -> std::io::Result<Vec<u8>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    rows.iter().try_for_each(|row| table.serialize(row))?;
    table.into_inner().map_err(csv::IntoInnerError::into_error)
}
