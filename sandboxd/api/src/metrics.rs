//! What sandboxes use, as the guest sees it and as the host sees it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Isolation, ListedSandbox};

/// A guest's own view of its resources. Sizes are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub timestamp: Timestamp,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct SampleFilter {
    /// The earliest time to include, in Unix seconds.
    pub start: Option<i64>,
    /// The latest time to include, in Unix seconds.
    pub end: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct SandboxIds {
    /// At most 100, with commas between them.
    pub sandbox_ids: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LatestSamples {
    /// By id. A sandbox that has ended, is paused or doesn't answer is left out.
    pub sandboxes: BTreeMap<String, Sample>,
}

/// What a sandbox costs the host. All are 0 while it is paused.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Memory {
    /// The template's pages that the guest has written.
    pub guest_private_bytes: u64,
    /// The template's pages that it has only read.
    pub guest_shared_bytes: u64,
    /// All that its VMM shares with no other process.
    pub private_bytes: u64,
    /// Its private memory, plus its share of the shared pages.
    pub proportional_bytes: u64,
    pub page_table_bytes: u64,
    /// How much more it would cost if it had copies of the template's pages.
    pub saved_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    #[serde(flatten)]
    pub memory: Memory,
    /// The CPU time of its present VMM.
    pub cpu_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Sandbox)]
pub struct MeasuredSandbox {
    #[serde(flatten)]
    pub listed: ListedSandbox,
    /// Null while it has no VM.
    #[schema(required)]
    pub usage: Option<Usage>,
    pub uses_browser: bool,
    /// Null while it has no VM.
    #[serde(default)]
    #[schema(required)]
    pub activity: Option<Activity>,
    /// How long it last took from needing to run until it ran. Null if its VM has never slept.
    #[serde(default)]
    #[schema(required)]
    pub wake_millis: Option<f64>,
}

/// Whether a running sandbox gets CPU time. It keeps its connections in each of these states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Awake,
    Asleep,
    WaitingForMemory,
    WaitingForDisk,
}

/// How short a host's memory is. When it is low, idle sandboxes sleep, and when it is high or
/// critical, busy ones take turns.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum MemoryPressure {
    #[default]
    None,
    Low,
    High,
    Critical,
}

/// All that the dashboard and `sandboxd top` show. Both lists are oldest first.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub runtime: Runtime,
    /// The running ones, and the 500 newest of the paused ones. Once their metadata adds up to
    /// 2 MiB, that of the others is left out.
    pub sandboxes: Vec<MeasuredSandbox>,
    /// How many paused sandboxes are not among those.
    #[serde(default)]
    pub older_paused: u32,
    pub starts: Vec<Start>,
    /// In a cluster, the highest of this node and those that run the team's sandboxes.
    #[serde(default)]
    pub memory_pressure: MemoryPressure,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Runtime {
    pub name: String,
    /// Whether guests' CPUs are emulated.
    pub emulated: bool,
    pub isolation: Isolation,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub at: Timestamp,
    /// As in the metric `sandboxd_start_seconds`.
    pub kind: String,
    /// From the request until the guest was ready.
    pub millis: f64,
}
