//! Brings up loopback and the link to the host.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use guest_protocol::{GATEWAY_IP, GATEWAY_MAC, GUEST_IP, PREFIX_LEN};
use rtnetlink::{LinkUnspec, RouteMessageBuilder};

pub async fn connect_network() -> Result<()> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    let connection = tokio::spawn(connection);

    for name in ["lo", "eth0"] {
        let up = netlink.link().set(LinkUnspec::new_with_name(name).up().build());
        up.execute().await.with_context(|| format!("bringing up {name}"))?;
    }
    let link: u32 = std::fs::read_to_string("/sys/class/net/eth0/ifindex")?.trim().parse()?;
    let address = netlink.address().add(link, GUEST_IP.into(), PREFIX_LEN);
    address.execute().await.context("setting the address")?;
    // A permanent entry spares each clone an ARP exchange before its first reply.
    let gateway = netlink.neighbours().add(link, GATEWAY_IP.into());
    let gateway = gateway.link_layer_address(&GATEWAY_MAC).replace();
    gateway.execute().await.context("adding the gateway")?;
    let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(GATEWAY_IP).build();
    netlink.route().add(route).execute().await.context("adding the default route")?;

    connection.abort();
    Ok(())
}
