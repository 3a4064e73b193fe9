//! The guest's name server. It forwards what the rules allow, and drops from each answer the
//! addresses that the guest can't reach.

use std::net::{Ipv4Addr, SocketAddrV4};

use guest_protocol::GATEWAY_IP;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use ipnet::IpNet;

use super::Settings;
use super::sandbox::SandboxState;

pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(GATEWAY_IP, 53);

/// The upstream resolver, which is `None` on a host that has no name server.
pub struct Resolver(Option<TokioResolver>);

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
            builder.build()
        });
        Self(resolver.inspect_err(|error| tracing::warn!("sandboxes have no DNS: {error}")).ok())
    }
}

/// Resolves `name` to the addresses that the operator's filter allows.
pub async fn addresses(sandbox: &SandboxState, name: &str) -> Vec<Ipv4Addr> {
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
    if !sandbox.rules.borrow().allow_lookup(&name.to_ascii()) {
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
        kind => look_up(sandbox, name, kind).await,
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
    let resolver = sandbox.shared.resolver.0.as_ref().ok_or(ResponseCode::ServFail)?;
    let found = match resolver.lookup(name.clone(), kind).await {
        Ok(found) => found,
        Err(error) if NetError::is_nx_domain(&error) => return Err(ResponseCode::NXDomain),
        Err(error) if error.is_no_records_found() => return Ok(Vec::new()),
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
