//! Creating, listing and describing sandboxes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Network, NetworkOptions, RegistryLogin, UnknownFields, VolumeMount};

// The database keeps a digest of this as JSON, to recognize a create that is repeated. So a new
// field must be left out of that JSON when it is None.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    /// A template or a snapshot, as `name` or `name:tag`. It may also be an image, if that can't be
    /// mistaken for either.
    #[serde(rename = "templateID", default)]
    pub template_id: String,
    /// An OCI image to start from, in place of `templateID`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// For the image's registry. It is not stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_registry: Option<RegistryLogin>,
    /// In seconds. The default is 300, or 15 on the route without `/v2`.
    pub timeout: Option<u32>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// The size of the disk for what it writes, rounded up to whole GiB. The default is its
    /// template's.
    #[serde(rename = "diskSizeMB", skip_serializing_if = "Option::is_none")]
    pub disk_size_mb: Option<u32>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Whether commands and files need a token. Only the route without `/v2` takes false.
    pub secure: Option<bool>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<NetworkOptions>,
    /// Whether it is paused at its timeout, instead of being killed.
    pub auto_pause: Option<bool>,
    /// If false, that pause keeps only its files.
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    /// How long it is kept while paused. Null means for ever, and the default is the operator's.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>)]
    pub paused_retention_seconds: Option<Option<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// With false, neither it nor its forks can get a browser.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub browser: Option<bool>,
    /// It shares a browser only with sandboxes of its team that name the same group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub browser_group: Option<String>,
    /// Whether it takes a checkpoint after each command, cell and write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<bool>,
    /// MCP servers. E2B's SDKs send this, and then start the gateway with it. It is not stored.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub mcp: Option<serde_json::Value>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

/// Whether traffic to a paused sandbox resumes it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoResume {
    pub enabled: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
pub struct SandboxFilter {
    /// A form, such as `a=1&b=2`, whose keys and values are percent-encoded once more.
    pub metadata: Option<String>,
    /// `running`, `paused`, or both with a comma between them.
    pub state: Option<String>,
    pub template: Option<String>,
    pub started_after: Option<Timestamp>,
    /// By start time. The default is `desc`.
    #[param(inline)]
    pub order: Option<SortOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SortOrder {
    Asc,
    Desc,
}

/// What separates a sandbox from the host. A container shares the host's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    Vm,
    Container,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Running,
    Paused,
}

/// What every description of a sandbox has.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The same as `templateID`.
    pub alias: String,
    /// Always `sandboxd`. E2B has deprecated it, but its clients require it.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The version of E2B's guest protocol that the sandbox speaks.
    pub envd_version: String,
    pub isolation: Isolation,
}

/// What a client needs to reach a sandbox's commands, files and ports.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// Its ports are at `<port>-<id>.<domain>`.
    pub domain: String,
    /// In a cluster, where its node can be reached with no second hop. It takes the same requests as
    /// the API's URL, which a client falls back to.
    #[serde(rename = "nodeURL", default, skip_serializing_if = "Option::is_none")]
    pub node_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// Null if its ports are public.
    #[schema(required)]
    pub traffic_access_token: Option<String>,
}

/// A sandbox that has just been created or connected to.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedSandbox {
    #[serde(flatten)]
    pub identity: Identity,
    pub state: SandboxState,
    pub started_at: Timestamp,
    /// When its timeout passes, or when it was paused.
    pub end_at: Timestamp,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub metadata: BTreeMap<String, String>,
    /// The sandbox that it is a fork of, which may have ended.
    #[schema(required)]
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    /// Its parent, that one's parent and so on, up to 16 of them.
    #[serde(rename = "ancestorIDs", default, skip_serializing_if = "Vec::is_empty")]
    pub ancestor_ids: Vec<String>,
    /// What went wrong, if that is why it is paused.
    #[schema(required)]
    pub paused_reason: Option<String>,
    /// In a cluster, the node that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// In a cluster, whether it is paused in a snapshot that has reached the bucket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    #[schema(required)]
    pub paused_retention_seconds: Option<u32>,
    /// When a paused sandbox is deleted.
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
    #[serde(default)]
    pub volume_mounts: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub listed: ListedSandbox,
    #[serde(flatten)]
    pub access: Access,
    #[schema(required)]
    pub allow_internet_access: Option<bool>,
    pub network: Network,
    pub lifecycle: Lifecycle,
    /// Whether it may have a browser.
    #[serde(default)]
    pub browser: bool,
    /// Whether it takes a checkpoint after each step.
    #[serde(default)]
    pub history: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub browser_group: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ChangeMetadata {
    /// A value sets its label, and null removes it. Other labels stay.
    pub metadata: BTreeMap<String, Option<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub on_timeout: OnTimeout,
    pub auto_resume: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_create_has_the_json_whose_digest_the_first_release_stored() {
        let body = r#"{"templateID": "a", "network": {"rules": {}}, "mcp": null}"#;
        let stored = concat!(
            r#"{"templateID":"a","timeout":null,"cpuCount":null,"memoryMB":null,"metadata":null,"#,
            r#""envVars":null,"secure":null,"allow_internet_access":null,"network":{"#,
            r#""allowPublicTraffic":null,"exposeLocalhostPorts":null,"maskRequestHost":null,"#,
            r#""allowOut":null,"denyOut":null,"rules":{}},"autoPause":null,"#,
            r#""autoPauseMemory":null,"autoResume":null,"mcp":null}"#,
        );
        let parsed: NewSandbox = serde_json::from_str(body).unwrap();
        assert_eq!(serde_json::to_string(&parsed).unwrap(), stored);
    }
}
