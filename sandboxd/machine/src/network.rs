//! Turns a sandbox's network settings into rules for its egress process.

use sandboxd_common::Error;
use sandboxd_net::egress::{Injection, Rules, SocksProxy, SocksTls};
use sandboxd_store::Network;

/// The error names the setting that is wrong.
pub fn egress_rules(network: &Network) -> Result<Rules, Error> {
    parse(network).map_err(Error::Invalid)
}

fn parse(network: &Network) -> Result<Rules, String> {
    let internet = network.allow_internet_access.unwrap_or(true);
    let mut rules = Rules::parse(&network.allow_out, &network.deny_out, internet)?;
    rules.allow_name_servers(network.dns_servers.as_deref().unwrap_or_default())?;
    let headers = network.rules.iter().map(|(host, rules)| {
        let transforms = rules.iter().filter_map(|rule| rule.transform.clone());
        (host.as_str(), transforms.flat_map(|transform| transform.headers).collect())
    });
    rules.injection = Injection::parse(headers.collect(), &network.secrets)?;
    if let Some(proxy) = &network.proxy {
        let tls = match proxy.tls.clone() {
            Some(tls) if tls.enabled => {
                Some(SocksTls { name: tls.server_name, roots: tls.ca_cert })
            }
            Some(tls) if tls.server_name.is_some() || tls.ca_cert.is_some() => {
                return Err("egressProxy.tls has settings, but is not enabled".into());
            }
            _ => None,
        };
        let (username, password) = (proxy.username.as_deref(), proxy.password.as_deref());
        rules.proxy = Some(SocksProxy::parse(&proxy.address, username, password, tls)?);
    }
    Ok(rules)
}
