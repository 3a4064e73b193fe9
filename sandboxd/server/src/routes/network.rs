//! A sandbox's network options, at create and in `PUT /sandboxes/{id}/network`.

use axum::http::uri::Authority;
use guest_protocol::ENVD_PORT;
use sandboxd_api::{NetworkOptions, NetworkUpdate};
use sandboxd_machine::egress_rules;
use sandboxd_net::egress::{RANDOM_PREFIX, has_random_placeholder};
use sandboxd_store::{Network, SandboxRecord, TeamId};

use crate::app::App;
use crate::error::{ApiError, refuse_unknown};
use crate::extract::{Object, Owned, Shared};
use crate::keys::Key;
use crate::reply::{Empty, NoContent, Result};

/// Longer than any domain. An entry is stored as it was written, with any spaces around it.
const MAX_ENTRY_BYTES: usize = 300;
const MAX_HTTPS_PORTS: usize = 128;

pub fn check(options: &NetworkOptions) -> Result<()> {
    refuse_unknown(&options.unknown, "network.")?;
    let mut entries = options.allow_out.iter().chain(&options.deny_out).flatten();
    if entries.any(|entry| entry.len() > MAX_ENTRY_BYTES) {
        return Err(ApiError::bad_request(format!(
            "an entry of allowOut or denyOut may have at most {MAX_ENTRY_BYTES} bytes"
        )));
    }
    let ports = options.https_ports.as_deref().unwrap_or_default();
    if ports.len() > MAX_HTTPS_PORTS || ports.iter().any(|port| [0, ENVD_PORT].contains(port)) {
        return Err(ApiError::bad_request(format!(
            "httpsPorts may have {MAX_HTTPS_PORTS} ports, and neither 0 nor {ENVD_PORT}"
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

/// Checks what depends on the database or on the host's network.
pub async fn check_stored(app: &App, team: &TeamId, network: &Network) -> Result<()> {
    if !network.is_confidential() {
        return Ok(());
    }
    super::secrets::require_encryption(app)?;
    let rules = egress_rules(network)?;
    let mut missing = rules.injection.references();
    if !missing.is_empty() {
        for secret in app.store.secrets(team, None, super::secrets::MAX_SECRETS).await? {
            missing.remove(&secret.reference);
        }
    }
    if let Some(reference) = missing.first() {
        return Err(ApiError::bad_request(match reference.starts_with(RANDOM_PREFIX) {
            true => "a rule has a random placeholder that is no secret's".into(),
            false => format!("there is no secret '{reference}' that can be used by its name"),
        }));
    }
    // A name is checked at each connection, since what it resolves to can change.
    if let Some(address) = rules.proxy.and_then(|proxy| proxy.host.parse().ok()) {
        let filter = app.driver.networks().egress.address_filter().map_err(anyhow::Error::new)?;
        if !filter.admits(address).await {
            let message = format!("egressProxy is at {address}, which sandboxes may not reach");
            return Err(ApiError::bad_request(message));
        }
    }
    Ok(())
}

/// It leaves out what would give a reader of the sandbox's details a credential.
pub fn view(record: &SandboxRecord, key: &Key) -> sandboxd_api::Network {
    let mut network = record.spec.network.clone();
    for transform in network.rules.values_mut().flatten().filter_map(|it| it.transform.as_mut()) {
        transform.headers.retain(|_, value| !key.is_read_only && !has_random_placeholder(value));
    }
    if let Some(proxy) = &mut network.proxy {
        proxy.password = None;
        proxy.tls.iter_mut().for_each(|tls| tls.ca_cert = None);
    }
    sandboxd_api::Network {
        allow_public_traffic: record.traffic_token.is_none(),
        expose_localhost_ports: !network.hide_localhost_ports,
        mask_request_host: network.mask_request_host,
        allow_out: network.allow_out,
        deny_out: network.deny_out,
        dns_servers: network.dns_servers,
        egress_proxy: network.proxy,
        https_ports: network.https_ports,
        rules: network.rules,
        secrets: network.secrets,
    }
}

pub async fn update(
    app: Shared,
    Owned(sandbox): Owned,
    Object(body): Object<NetworkUpdate>,
) -> Result<NoContent> {
    let inbound = &body.network;
    if inbound.allow_public_traffic.or(inbound.expose_localhost_ports).is_some()
        || inbound.mask_request_host.is_some()
        || inbound.https_ports.as_ref().is_some_and(|ports| !ports.is_empty())
    {
        return Err(ApiError::bad_request(
            "allowPublicTraffic, exposeLocalhostPorts, maskRequestHost and httpsPorts are fixed at \
             create",
        ));
    }
    check(&body.network)?;
    let network = Network::from_request(body.network, body.allow_internet_access);
    check_stored(&app, &sandbox.record().team, &network).await?;
    sandbox.set_egress(network).await?;
    Ok(Empty)
}
