//! What a sandbox's owner has chosen for it.
//!
//! Create, fork, resume and a move between nodes all pass one [`SandboxSpec`] along, and it is
//! stored whole. A new option is one field here, with a default for the rows that lack it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use sandboxd_api::{EgressProxy, NetworkOptions, NetworkRule, NewSandbox};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxSpec {
    pub metadata: BTreeMap<String, String>,
    /// Only a new sandbox's spec has these. Afterwards they are in its row alone, and
    /// [`crate::Store::variables`] reads them.
    pub env: BTreeMap<String, String>,
    pub network: Network,
    /// What is saved when the timeout passes. With none, the timeout kills the sandbox.
    pub auto_pause: Option<Keep>,
    /// Whether traffic resumes the sandbox after its owner or its timeout has paused it.
    pub auto_resume: bool,
    /// The timeout that it was created with.
    pub timeout_seconds: u32,
    /// How long it is kept while paused. None means for ever.
    pub retention_seconds: Option<u32>,
    /// Whether it shares its browser with no other sandbox.
    pub own_browser: bool,
    pub no_browser: bool,
    pub browser_group: Option<String>,
    /// How often its browser's URLs have been revoked.
    pub browser_revocations: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeMount>,
    /// Whether it takes a checkpoint after each step.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub history: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub name: String,
    /// One of the host's folders has none.
    pub id: Option<String>,
    pub path: String,
    pub is_read_only: bool,
}

impl SandboxSpec {
    /// Takes from `defaults` what the request leaves out.
    pub fn from_request(request: NewSandbox, defaults: Self) -> Self {
        Self {
            metadata: request.metadata.unwrap_or_default(),
            env: request.env_vars.unwrap_or_default(),
            network: Network::from_request(
                request.network.unwrap_or_default(),
                request.allow_internet_access,
            ),
            auto_pause: (request.auto_pause == Some(true))
                .then_some(Keep::from_request(request.auto_pause_memory)),
            auto_resume: request.auto_resume.is_some_and(|resume| resume.enabled),
            timeout_seconds: request.timeout.unwrap_or(defaults.timeout_seconds),
            retention_seconds: request
                .paused_retention_seconds
                .unwrap_or(defaults.retention_seconds),
            no_browser: request.browser == Some(false),
            browser_group: request.browser_group,
            history: request.history == Some(true),
            ..defaults
        }
    }

    /// About how much memory its metadata takes.
    pub fn metadata_bytes(&self) -> usize {
        let overhead = 4 * size_of::<String>();
        self.metadata.iter().map(|(key, value)| overhead + key.len() + value.len()).sum()
    }
}

/// A sandbox's network settings, as its owner wrote them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub allow_internet_access: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub mask_request_host: Option<String>,
    pub hide_localhost_ports: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    /// By host.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<NetworkRule>>,
    /// The hosts that may be sent each secret, by its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<EgressProxy>,
}

impl Network {
    pub fn from_request(options: NetworkOptions, allow_internet_access: Option<bool>) -> Self {
        Self {
            allow_internet_access,
            allow_out: options.allow_out.unwrap_or_default(),
            deny_out: options.deny_out.unwrap_or_default(),
            mask_request_host: options.mask_request_host.filter(|mask| !mask.is_empty()),
            hide_localhost_ports: options.expose_localhost_ports == Some(false),
            https_ports: options.https_ports.unwrap_or_default(),
            dns_servers: options.dns_servers,
            rules: options.rules.into_iter().flatten().fold(
                BTreeMap::new(),
                |mut all, (host, rules)| {
                    all.entry(host.to_ascii_lowercase()).or_default().extend(rules);
                    all
                },
            ),
            secrets: options.secrets.into_iter().flatten().fold(
                BTreeMap::new(),
                |mut all, (name, hosts)| {
                    all.entry(name.to_ascii_lowercase()).or_default().extend(hosts);
                    all
                },
            ),
            proxy: options.egress_proxy,
        }
    }

    /// Takes what concerns outbound traffic from `new`. The rest is fixed at create.
    pub fn replace_outbound(&mut self, new: Self) {
        let Self { mask_request_host, hide_localhost_ports, https_ports, .. } =
            std::mem::take(self);
        *self = Self { mask_request_host, hide_localhost_ports, https_ports, ..new };
    }

    /// Whether it may hold credentials, or uses some. It is then stored encrypted.
    pub fn is_confidential(&self) -> bool {
        !self.rules.is_empty() || !self.secrets.is_empty() || self.proxy.is_some()
    }
}

/// What a snapshot saves: the disk alone, or the memory with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Memory,
    Disk,
}

impl Keep {
    /// Reads a request's `memory` field.
    pub fn from_request(memory: Option<bool>) -> Self {
        if memory == Some(false) { Self::Disk } else { Self::Memory }
    }
}

/// A spec as the database stores it and as nodes send it to each other. Three fields have a JSON
/// column each, and all the others share the column `lifecycle`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpecColumns {
    pub(crate) metadata: Value,
    /// These two are erased when the sandbox ends, since they may hold secrets.
    pub(crate) env: Value,
    pub(crate) network: Value,
    pub(crate) lifecycle: Map<String, Value>,
}

impl From<&SandboxSpec> for SpecColumns {
    fn from(spec: &SandboxSpec) -> Self {
        let Ok(Value::Object(mut fields)) = serde_json::to_value(spec) else {
            unreachable!("a struct whose maps have strings as keys is a JSON object");
        };
        let [metadata, env, network] =
            ["metadata", "env", "network"].map(|name| fields.remove(name).unwrap_or_default());
        Self { metadata, env, network, lifecycle: fields }
    }
}

impl TryFrom<SpecColumns> for SandboxSpec {
    type Error = serde_json::Error;

    fn try_from(columns: SpecColumns) -> serde_json::Result<Self> {
        let SpecColumns { metadata, env, network, lifecycle: mut fields } = columns;
        let own = [("metadata", metadata), ("env", env), ("network", network)];
        fields.extend(own.map(|(name, value)| (name.to_owned(), value)));
        serde_json::from_value(fields.into())
    }
}
