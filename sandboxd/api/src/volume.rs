//! Volumes, their mounts and their files.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::UnknownFields;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct NewVolume {
    /// Up to 128 letters, digits, `-` and `_`.
    pub name: String,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub name: String,
    /// What it counts for against its team's storage.
    pub used_bytes: u64,
    /// Whether it is a dataset, which can't change.
    pub frozen: bool,
    pub created_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeAndToken {
    #[serde(flatten)]
    pub volume: Volume,
    /// The bearer token for its files. It lasts as long as the API key that has asked for it.
    pub token: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeMount {
    /// A volume's name, or `host/<name>` for a folder that the operator offers.
    pub name: String,
    /// An absolute path in the sandbox.
    pub path: String,
    /// The default is false, unless the volume can't be written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum VolumeEntryType {
    Unknown,
    File,
    Directory,
    Symlink,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: VolumeEntryType,
    pub path: String,
    pub size: u64,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    /// What a symlink points to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct VolumePath {
    /// From the top of the volume.
    pub path: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
pub struct VolumeListing {
    pub path: String,
    /// How many levels of folders to list. The default is 1.
    pub depth: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
pub struct NewVolumeEntry {
    pub path: String,
    /// The default for both ids is 1000, which is that of `user`.
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
    /// Whether to make missing folders on the way, and to accept that the path exists.
    pub force: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeEntryChanges {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}
