//! A sandbox's network options, at create and in `PUT /sandboxes/{id}/network`.

use axum::http::StatusCode;
use axum::http::uri::Authority;
use sandboxd_store::Network;
use serde::{Deserialize, Serialize};

use super::ApiError;
use super::extract::{Object, Owned};
use super::unbuilt::Others;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkRequest {
    pub allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(flatten)]
    others: Others,
}

impl NetworkRequest {
    pub fn into_settings(self, allow_internet_access: Option<bool>) -> Result<Network, ApiError> {
        self.others.refuse_any_in_use("network.")?;
        let mask = self.mask_request_host.filter(|mask| !mask.is_empty());
        if let Some(mask) = &mask
            && (mask.len() > 260
                || mask.contains('@')
                || mask.replace("${PORT}", "80").parse::<Authority>().is_err())
        {
            let message = format!(
                "maskRequestHost must be a host with an optional port, such as \
                 localhost:${{PORT}}, not '{mask}'"
            );
            return Err(ApiError::bad_request(message));
        }
        Ok(Network {
            allow_internet_access,
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out: self.deny_out.unwrap_or_default(),
            mask_request_host: mask,
            hide_localhost_ports: self.expose_localhost_ports == Some(false),
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct Update {
    #[serde(alias = "allowInternetAccess")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    network: NetworkRequest,
}

/// Replaces the egress rules. What the body leaves out is cleared.
pub async fn update(
    Owned(sandbox): Owned,
    Object(body): Object<Update>,
) -> Result<StatusCode, ApiError> {
    let inbound = &body.network;
    if inbound.allow_public_traffic.or(inbound.expose_localhost_ports).is_some()
        || inbound.mask_request_host.is_some()
    {
        return Err(ApiError::bad_request(
            "allowPublicTraffic, exposeLocalhostPorts and maskRequestHost are fixed at create",
        ));
    }
    sandbox.set_egress(body.network.into_settings(body.allow_internet_access)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
