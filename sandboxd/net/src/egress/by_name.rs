//! Connections that a sandbox's browser makes. They come to the listener's own address, and begin
//! with a port, a length and a host. The rules are those that the guest would meet if it looked the
//! host up and dialled it.

use std::io;
use std::net::Ipv4Addr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::dns;
use super::gate::Gate;

/// Is sent once the server has accepted.
pub(super) const CONNECTED: u8 = 1;

/// `egress` must come from [`Namespace::connect_to_egress`](crate::Namespace::connect_to_egress).
/// Afterwards it leads to the host.
pub async fn dial_by_name(egress: &mut TcpStream, host: &str, port: u16) -> io::Result<()> {
    let length = u8::try_from(host.len()).map_err(io::Error::other)?;
    egress.write_all(&[&port.to_be_bytes()[..], &[length], host.as_bytes()].concat()).await?;
    egress.read_u8().await.map(drop)
}

pub(super) async fn read_request(browser: &mut TcpStream) -> io::Result<(String, u16)> {
    let port = browser.read_u16().await?;
    let mut host = vec![0; browser.read_u8().await?.into()];
    browser.read_exact(&mut host).await?;
    Ok((String::from_utf8(host).map_err(io::Error::other)?, port))
}

/// Those that the sandbox may reach by that host.
pub(super) async fn addresses(gate: &Gate, host: &str) -> Vec<Ipv4Addr> {
    let mut addresses = match host.parse() {
        Ok(address) => Vec::from_iter(gate.host.fence.admits(address).await.then_some(address)),
        Err(_) if gate.rules.borrow().allow_lookup(host) => dns::addresses(gate, host).await,
        Err(_) => Vec::new(),
    };
    addresses.retain(|&address| gate.allows(address) || gate.rules.borrow().allow_domain(host));
    addresses
}
