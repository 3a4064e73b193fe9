//! A sandbox's network settings.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::UnknownFields;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkOptions {
    /// If false, its ports need the traffic access token. It is fixed at create.
    pub allow_public_traffic: Option<bool>,
    /// If false, servers that listen only on its loopback can't be reached. It is fixed at create.
    pub expose_localhost_ports: Option<bool>,
    /// The Host header that its servers get, such as `localhost:${PORT}`. It is fixed at create.
    pub mask_request_host: Option<String>,
    /// Addresses, ranges, domains and `*.domain`. It takes precedence over `denyOut`.
    pub allow_out: Option<Vec<String>>,
    /// Addresses and ranges.
    pub deny_out: Option<Vec<String>>,
    /// Addresses that it may reach as well if `allowOut` has a domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<EgressProxy>,
    /// Its ports that serve HTTPS. Their certificates are not checked. It is fixed at create.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    /// The headers to set on HTTPS requests, by `domain` or `*.domain`, with `:port` unless that is
    /// 443. A value may have secrets' placeholders.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<BTreeMap<String, Vec<NetworkRule>>>,
    /// The hosts that may be sent each secret, by its name. The sandbox gets a variable of that
    /// name in upper case, with a placeholder that is replaced on the way to those hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<BTreeMap<String, Vec<String>>>,
    #[serde(flatten)]
    #[schema(ignore)]
    pub unknown: UnknownFields,
}

/// Replaces the rules for outbound traffic. What it leaves out is cleared.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct NetworkUpdate {
    #[serde(alias = "allowInternetAccess")]
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    pub network: NetworkOptions,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    pub allow_public_traffic: bool,
    pub expose_localhost_ports: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    /// Without its password and its certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<EgressProxy>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
    /// Without the headers that have a random placeholder. A read-only key gets no headers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<NetworkRule>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transform: Option<Transform>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transform {
    /// Each replaces any header of its name.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

/// A SOCKS5 proxy for all of a sandbox's outbound TCP.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EgressProxy {
    /// `host:port`.
    pub address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<EgressProxyTls>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EgressProxyTls {
    pub enabled: bool,
    /// The name in the proxy's certificate. The default is its host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
    /// Certificates in PEM, to trust in place of the host's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_cert: Option<String>,
}
