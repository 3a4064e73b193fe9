//! The operator's address filter: the addresses that no sandbox may reach, whatever its own rules
//! say.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use futures_util::StreamExt;
use ipnet::{IpNet, Ipv4Net};
use rtnetlink::packet_route::route::RouteType;
use rtnetlink::{Handle, RouteMessageBuilder};

use super::Settings;

const fn range(a: u8, b: u8, c: u8, d: u8, bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), bits)
}

/// Blocked unless the operator allows them.
const PRIVATE: &[Ipv4Net] = &[
    range(10, 0, 0, 0, 8),
    range(100, 64, 0, 0, 10),
    range(168, 63, 129, 16, 32), // Azure's host agent, which has a public address
    range(169, 254, 0, 0, 16),
    range(172, 16, 0, 0, 12),
    range(192, 0, 0, 0, 24),
    range(192, 168, 0, 0, 16),
    range(198, 18, 0, 0, 15),
];

/// Always blocked: "this host", loopback, multicast and the reserved range.
const UNROUTABLE: &[Ipv4Net] =
    &[range(0, 0, 0, 0, 8), range(127, 0, 0, 0, 8), range(224, 0, 0, 0, 3)];

#[derive(Debug)]
pub struct AddressFilter {
    allow: Vec<IpNet>,
    deny: Vec<IpNet>,
    routes: Handle,
}

impl AddressFilter {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let (connection, routes, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self { allow: settings.allow.clone(), deny: settings.deny.clone(), routes })
    }

    pub fn denies_everything(&self) -> bool {
        IpNet::aggregate(&self.deny).contains(&Ipv4Net::default().into())
    }

    pub async fn admits(&self, address: Ipv4Addr) -> bool {
        let ip = IpAddr::V4(address);
        let within = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&address));
        let listed = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&ip));
        if within(UNROUTABLE) || listed(&self.deny) || (within(PRIVATE) && !listed(&self.allow)) {
            return false;
        }
        // Allowing a subnet, such as a mirror's, doesn't expose this host's own address in it. That
        // needs an entry with the exact address.
        self.allow.contains(&ip.into()) || self.is_another_machine(address).await
    }

    /// Whether `address` routes to another machine. The kernel is asked each time, because the
    /// host's addresses can change.
    async fn is_another_machine(&self, address: Ipv4Addr) -> bool {
        let question =
            RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(address, 32).build();
        let route = std::pin::pin!(self.routes.route().get(question).execute()).next().await;
        matches!(route, Some(Ok(route)) if route.header.kind == RouteType::Unicast)
    }
}
