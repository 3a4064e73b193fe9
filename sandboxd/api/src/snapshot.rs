//! Named snapshots, forks and rollbacks.

use std::collections::BTreeMap;

use jiff::Timestamp;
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
    /// It has the sandbox's labels, and these. Null leaves one out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, Option<String>>>,
    /// After this long it is deleted. By default it stays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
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
    pub created_at: Timestamp,
    /// When it is deleted.
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
    /// The sandbox that it was taken of, which may have ended.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// What that sandbox was created from. This and the next two are null for a snapshot that
    /// the first release has taken.
    #[schema(required)]
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    /// The memory and the disk in which it differs from its template. Snapshots share what is
    /// equal, so together they take less.
    #[schema(required)]
    pub size_bytes: Option<u64>,
    /// False if it has only the files.
    #[schema(required)]
    pub memory: Option<bool>,
    pub metadata: BTreeMap<String, String>,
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
    /// The children have their parent's labels, and these. Null leaves one out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, Option<String>>>,
    /// New commands in the children get their parent's variables, and these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// The step of its history to copy. The default is the sandbox as it is now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u32>,
    /// Whether each child keeps a history of its own. By default it does if its parent does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<bool>,
    /// If true, the children are killed at their timeout, even if their parent would be paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temporary: Option<bool>,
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
    /// A request has either this or `step`.
    #[serde(rename = "snapshotID", skip_serializing_if = "Option::is_none")]
    pub snapshot_id: Option<String>,
    /// A step of the sandbox's history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u32>,
    /// If false, the sandbox boots from the snapshot's disk.
    pub memory: Option<bool>,
}
