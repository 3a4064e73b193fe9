//! The guest's name server. It forwards what the rules allow, and drops from each answer the
//! addresses that the guest can't reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use guest_protocol::GATEWAY_IP;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use ipnet::IpNet;

use super::Settings;
use super::report::{Activity, Protocol};
use super::rules::host_name;
use super::sandbox::SandboxState;

pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(GATEWAY_IP, 53);
/// Behind a proxy, the host may be unable to resolve public names. They all get this address, from
/// a range that the filter closes, and a connection to it must name its host.
pub const BEHIND_PROXY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PROXY_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(1500);
const BEHIND_PROXY_SECONDS: u32 = 30;

/// The upstream resolver, which is `None` on a host that has no name server.
pub struct Resolver(Option<TokioResolver>);

impl std::fmt::Debug for Resolver {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Resolver")
    }
}

impl Resolver {
    pub fn new(settings: &Settings) -> Self {
        let servers = settings.dns_servers.iter().copied().map(NameServerConfig::udp_and_tcp);
        let builder = if settings.dns_servers.is_empty() {
            TokioResolver::builder_tokio()
        } else {
            let config = ResolverConfig::from_name_servers(servers.collect());
            Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
        };
        let resolver = builder.and_then(|mut builder| {
            // A shared cache would tell one sandbox what another has looked up.
            builder.options_mut().cache_size = 0;
            // The default is too few for all sandboxes together. Each has its own cap.
            builder.options_mut().max_active_requests = 4096;
            if settings.proxy.is_some() {
                // Its name servers may never answer for a public name, and guests wait only 5 s.
                (builder.options_mut().timeout, builder.options_mut().attempts) =
                    (PROXY_TIMEOUT, 0);
            }
            builder.build()
        });
        Self(resolver.inspect_err(|error| tracing::warn!("sandboxes have no DNS: {error}")).ok())
    }

    pub async fn look_up_unfiltered(&self, host: &str) -> std::io::Result<Vec<IpAddr>> {
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        let resolver = self.0.as_ref().ok_or(std::io::ErrorKind::NotFound)?;
        Ok(resolver.lookup_ip(host).await.map_err(std::io::Error::other)?.iter().collect())
    }
}

/// Resolves `name`, which may be an address, to those that the operator's filter allows.
pub async fn admitted(sandbox: &SandboxState, name: &str) -> Vec<Ipv4Addr> {
    if let Ok(address) = name.parse() {
        return Vec::from_iter(sandbox.shared.filter.admits(address).await.then_some(address));
    }
    let Ok(mut name) = Name::from_ascii(name) else {
        return Vec::new();
    };
    // Without this, the resolver would try the host's search domains.
    name.set_fqdn(true);
    let records = look_up(sandbox, &name, RecordType::A).await.unwrap_or_default();
    records.iter().filter_map(address).collect()
}

/// Returns the reply to a DNS query, or `None` if the bytes are not a query. Over UDP a long reply
/// is truncated, which makes the guest ask again over TCP.
pub async fn answer(sandbox: &SandboxState, query: &[u8], over_udp: bool) -> Option<Vec<u8>> {
    let query = Message::from_vec(query).ok()?;
    if query.metadata.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
    reply.metadata.recursion_desired = query.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    let records = match &query.queries[..] {
        [question] if query.metadata.op_code == OpCode::Query => {
            reply.add_query(question.clone());
            resolve(sandbox, question).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    match records {
        Ok(records) => reply.answers = records,
        Err(code) => reply.metadata.response_code = code,
    }
    let bytes = reply.to_vec().ok()?;
    if over_udp && bytes.len() > query.max_payload().into() {
        return reply.truncate().to_vec().ok();
    }
    Some(bytes)
}

async fn resolve(sandbox: &SandboxState, question: &Query) -> Result<Vec<Record>, ResponseCode> {
    let name = question.name();
    let (host, is_allowed) =
        (host_name(&name.to_ascii()), sandbox.rules.borrow().allow_lookup(&name.to_ascii()));
    // A look-up alone can carry data away.
    let (protocol, address, port) = (Protocol::Dns, None, None);
    sandbox.reporter.note(Activity::Connection {
        protocol,
        host: host.clone(),
        address,
        port,
        is_allowed,
    });
    if !is_allowed {
        return Err(ResponseCode::Refused);
    }
    // Reverse look-ups would list the hosts of the operator's network.
    match name.parse_arpa_name() {
        Ok(IpNet::V4(range)) if sandbox.shared.filter.admits(range.addr()).await => {}
        Ok(_) if name.num_labels() > 0 => return Err(ResponseCode::NXDomain),
        _ => {}
    }
    match question.query_type() {
        // Guests have no IPv6, and these records carry addresses of their own.
        RecordType::AAAA | RecordType::HTTPS | RecordType::SVCB => Ok(Vec::new()),
        RecordType::ANY | RecordType::AXFR | RecordType::IXFR => Err(ResponseCode::NotImp),
        kind => {
            let records = look_up(sandbox, name, kind).await?;
            if let Some(host) = host {
                sandbox.remember(records.iter().filter_map(self::address), &host);
            }
            Ok(records)
        }
    }
}

async fn look_up(
    sandbox: &SandboxState,
    name: &Name,
    kind: RecordType,
) -> Result<Vec<Record>, ResponseCode> {
    if sandbox.shared.filter.denies_everything() {
        return Err(ResponseCode::Refused);
    }
    let found = match &sandbox.shared.resolver.0 {
        Some(resolver) => resolver.lookup(name.clone(), kind).await.map_err(Some),
        None => Err(None),
    };
    // A name of one label can only be one of the proxy's own network.
    let is_for_proxy =
        sandbox.shared.settings.proxy.is_some() && kind == RecordType::A && name.num_labels() > 1;
    let found = match found {
        Ok(found) => found,
        Err(_) if is_for_proxy => {
            let data = RData::A(BEHIND_PROXY.into());
            return Ok(vec![Record::from_rdata(name.clone(), BEHIND_PROXY_SECONDS, data)]);
        }
        Err(Some(error)) if NetError::is_nx_domain(&error) => return Err(ResponseCode::NXDomain),
        Err(Some(error)) if error.is_no_records_found() => return Ok(Vec::new()),
        Err(_) => return Err(ResponseCode::ServFail),
    };
    let mut records = Vec::new();
    for record in found.answers() {
        match address(record) {
            Some(address) if !sandbox.shared.filter.admits(address).await => {}
            _ => records.push(record.clone()),
        }
    }
    Ok(records)
}

fn address(record: &Record) -> Option<Ipv4Addr> {
    match &record.data {
        RData::A(address) => Some(address.0),
        _ => None,
    }
}
