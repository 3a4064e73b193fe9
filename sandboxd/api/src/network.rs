//! A sandbox's network settings.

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
}
