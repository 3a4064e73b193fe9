//! Outbound connections that a sandbox's browser makes by host name.
//!
//! The browser's service connects to the egress listener's own address, and sends a port, a length
//! and a host. The same rules apply as if the guest had resolved the host and connected to it.

use std::io;
use std::net::Ipv4Addr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::dial::Destination;
use super::dns;
use super::rules::host_name;
use super::sandbox::SandboxState;

/// The byte that the egress process sends once the server has accepted the connection.
pub(super) const CONNECTED: u8 = 1;

/// Asks the egress process to connect the stream `egress` to `host`. The stream must come from
/// [`Namespace::connect_to_egress`](crate::Namespace::connect_to_egress).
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

/// Resolves `host` to the addresses that the sandbox may reach.
pub(super) async fn destination(sandbox: &SandboxState, host: &str, port: u16) -> Destination {
    let name = host_name(host);
    let may_look_up = name.as_ref().is_some_and(|name| sandbox.rules.borrow().allow_lookup(name));
    let mut addresses = Vec::new();
    if may_look_up || host.parse::<Ipv4Addr>().is_ok() {
        addresses = dns::admitted(sandbox, host).await;
    }
    addresses
        .retain(|&address| sandbox.allows(address) || sandbox.rules.borrow().allow_domain(host));
    Destination { name, addresses, port }
}
