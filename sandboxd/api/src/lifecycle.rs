//! Pausing and resuming a sandbox, and changing its size or how long it lives.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::UnknownFields;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    /// If false, only its files are kept, and it boots when it resumes.
    pub memory: Option<bool>,
    /// If false, a guest that doesn't answer is paused with its disk alone. Otherwise the pause
    /// fails, and the sandbox runs on.
    pub require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connect {
    /// It then runs for at least this many seconds. The default is 300, or 15 on `/resume`.
    pub timeout: Option<u32>,
    /// If true, a paused sandbox gets at least the timeout that it was created with.
    #[serde(default)]
    pub own_timeout: bool,
    /// If false, a paused sandbox boots from its disk.
    pub memory: Option<bool>,
    /// A connect doesn't resize a sandbox, so this must be what it has.
    pub cpu_count: Option<u32>,
    /// A connect doesn't resize a sandbox, so this must be what it has.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// What is left out stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Resize {
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// It is rounded up to whole GiB, and can only grow.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetTimeout {
    /// In seconds from now. It may be sooner than before.
    pub timeout: u32,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Refresh {
    /// It then runs for at least this many seconds. The default is 15.
    pub duration: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetRetention {
    /// How long it is kept while paused: from an hour to 100 years, or null for ever.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub paused_retention_seconds: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}
