//! Building a template. A client asks for a build, uploads the files that its steps copy, starts
//! the build with a plan, and polls its status.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Direction, Level, UnknownFields};

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    /// `name` or `name:tag`.
    pub name: Option<String>,
    /// What older clients send in place of `name`.
    pub alias: Option<String>,
    pub tags: Option<Vec<String>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// It must be within the server's limit, and has no other effect.
    pub max_cpu_count: Option<u32>,
    /// It must be within the server's limit, and has no other effect.
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mb: Option<u32>,
    pub min_free_disk_mb: Option<u32>,
    /// The size of the disk for what its steps and its sandboxes write, rounded up to whole GiB.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// A build that waits for its plan.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AcceptedBuild {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub public: bool,
    pub names: Vec<String>,
    pub aliases: Vec<String>,
    /// The tags that it gets when it is ready.
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UploadLink {
    /// Whether the server has these files already.
    pub present: bool,
    /// Where to PUT them, as a tar. It needs no key, and lasts an hour.
    pub url: String,
}

/// It must have exactly one of `fromImage`, `fromTemplate`, `fromArchive` and `fromDockerfile`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildPlan {
    pub from_image: Option<String>,
    /// A template, or a snapshot.
    pub from_template: Option<String>,
    /// The hash of an upload that holds an OCI or Docker archive.
    pub from_archive: Option<String>,
    /// Any steps run after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_dockerfile: Option<Dockerfile>,
    pub from_image_registry: Option<RegistryLogin>,
    /// Whether every step runs again, even if it is cached.
    pub force: Option<bool>,
    pub steps: Option<Vec<BuildStep>>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// Whether steps run as root in `/`, as they do in a Dockerfile.
    pub docker_defaults: Option<bool>,
    /// Whether its sandboxes run systemd. The default is as in its parent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub systemd: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dockerfile {
    pub text: String,
    /// The hash of an upload with the files that it may read. No `.dockerignore` is applied to them.
    pub context: Option<String>,
    /// Whether the upload has only the files that `text` names. A parent's ONBUILD may need others.
    pub is_context_partial: Option<bool>,
    /// The hash of an upload for each name such as `oci-archive:image.tar`.
    pub archives: Option<BTreeMap<String, String>>,
    pub build_args: Option<BTreeMap<String, String>>,
    /// In base64, by their ids. They are never stored.
    pub secrets: Option<BTreeMap<String, String>>,
    /// The stage that becomes the template. The default is the last.
    pub target: Option<String>,
    /// The one registry that gets `fromImageRegistry`. It may be left out if only one image is named.
    pub registry: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

impl std::fmt::Debug for Dockerfile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Dockerfile(secret)")
    }
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum RegistryLogin {
    #[serde(rename = "registry")]
    Password { username: String, password: String },
    #[serde(rename_all = "camelCase")]
    Gcp { service_account_json: String },
    /// It is refused with 501.
    Aws,
}

impl std::fmt::Debug for RegistryLogin {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("RegistryLogin(secret)")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `ARG`, `WORKDIR` or `USER`.
    pub r#type: String,
    pub args: Option<Vec<String>>,
    /// For a COPY, the hash of its upload.
    pub files_hash: Option<String>,
    /// Whether it runs again, even if it is cached.
    pub force: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

impl BuildStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Error => "error",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct BuildLogFilter {
    /// How many lines to skip.
    pub logs_offset: Option<u32>,
    /// Where the page starts, in Unix milliseconds.
    pub cursor: Option<i64>,
    #[param(inline)]
    pub direction: Option<Direction>,
    /// At most 100, which is the default.
    pub limit: Option<u32>,
    /// The lowest level that is shown.
    #[param(inline)]
    pub level: Option<Level>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildProgress {
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub status: BuildStatus,
    /// The messages of `logEntries`.
    pub logs: Vec<String>,
    pub log_entries: Vec<BuildLogEntry>,
    /// In a cluster, whether the build has reached the bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildFailure {
    pub message: String,
    /// The step's number, or the name of another part of the build.
    pub step: String,
    /// Always empty. The build's own log has the lines.
    pub log_entries: Vec<BuildLogEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildLogEntry {
    pub timestamp: Timestamp,
    pub level: Level,
    pub step: String,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildLogs {
    pub logs: Vec<BuildLogEntry>,
}
