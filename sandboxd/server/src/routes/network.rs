//! A sandbox's network options, at create and in `PUT /sandboxes/{id}/network`.

use axum::http::uri::Authority;
use sandboxd_api::{NetworkOptions, NetworkUpdate};
use sandboxd_store::Network;

use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Object, Owned};
use crate::reply::{Empty, NoContent, Result};

pub fn settings(options: NetworkOptions, allow_internet_access: Option<bool>) -> Result<Network> {
    refuse_unknown(&options.unknown, "network.")?;
    let mask = options.mask_request_host.filter(|mask| !mask.is_empty());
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
        allow_out: options.allow_out.unwrap_or_default(),
        deny_out: options.deny_out.unwrap_or_default(),
        mask_request_host: mask,
        hide_localhost_ports: options.expose_localhost_ports == Some(false),
    })
}

pub async fn update(
    Owned(sandbox): Owned,
    Object(body): Object<NetworkUpdate>,
) -> Result<NoContent> {
    let inbound = &body.network;
    if inbound.allow_public_traffic.or(inbound.expose_localhost_ports).is_some()
        || inbound.mask_request_host.is_some()
    {
        return Err(ApiError::bad_request(
            "allowPublicTraffic, exposeLocalhostPorts and maskRequestHost are fixed at create",
        ));
    }
    sandbox.set_egress(settings(body.network, body.allow_internet_access)?).await?;
    Ok(Empty)
}
