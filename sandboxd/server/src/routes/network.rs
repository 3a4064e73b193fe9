//! A sandbox's network options, at create and in `PUT /sandboxes/{id}/network`.

use axum::http::uri::Authority;
use sandboxd_api::{NetworkOptions, NetworkUpdate};
use sandboxd_store::Network;

use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Object, Owned};
use crate::reply::{Empty, NoContent, Result};

/// Longer than any domain. An entry is stored as it was written, with any spaces around it.
const MAX_ENTRY_BYTES: usize = 300;

pub fn check(options: &NetworkOptions) -> Result<()> {
    refuse_unknown(&options.unknown, "network.")?;
    let mut entries = options.allow_out.iter().chain(&options.deny_out).flatten();
    if entries.any(|entry| entry.len() > MAX_ENTRY_BYTES) {
        return Err(ApiError::bad_request(format!(
            "an entry of allowOut or denyOut may have at most {MAX_ENTRY_BYTES} bytes"
        )));
    }
    if let Some(mask) = options.mask_request_host.as_ref().filter(|mask| !mask.is_empty())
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
    Ok(())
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
    check(&body.network)?;
    sandbox.set_egress(Network::from_request(body.network, body.allow_internet_access)).await?;
    Ok(Empty)
}
