//! Named snapshots, forks and rollbacks.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Connection, ErrorBody, UnknownFields};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSnapshot {
    /// `name` or `name:tag`. The default is a random one.
    pub name: Option<String>,
    /// If false, only the files are saved.
    pub memory: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    /// A create takes this as its `templateID`.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    pub names: Vec<String>,
    /// In a cluster, whether it has reached the bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotFilter {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fork {
    /// From 1, which is the default, to 100.
    pub count: Option<u32>,
    /// In seconds. The default is the timeout that the parent was created with.
    pub timeout: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// One child of a fork, or the reason why it did not start.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ForkOutcome {
    Sandbox(Connection),
    Error(ErrorBody),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// If false, the sandbox boots from the snapshot's disk.
    pub memory: Option<bool>,
}
