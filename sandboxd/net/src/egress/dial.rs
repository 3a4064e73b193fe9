//! Connects to a server that the rules allow: directly, or through the sandbox's proxy, the
//! operator's, or both. If a proxy fails, so does the connection.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::credentials::parse_roots;
use super::proxy::HttpProxy;
use super::relay::{Connection, Stream, metered};
use super::sandbox::SandboxState;
use super::{dns, intercept};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Destination {
    /// A proxy is given this in place of an address.
    pub name: Option<String>,
    /// Those that the operator's filter and the sandbox's rules allow.
    pub addresses: Vec<Ipv4Addr>,
    pub port: u16,
}

pub enum Server {
    Socket(Connection),
    /// It runs inside TLS to a proxy.
    Tunnel(Box<dyn Stream>),
}

impl Server {
    pub fn into_stream(self, sandbox: &Arc<SandboxState>) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Socket(socket) => Ok(Box::new(metered(sandbox, socket)?)),
            Self::Tunnel(stream) => Ok(stream),
        }
    }
}

impl Destination {
    fn host(&self) -> io::Result<String> {
        let address = self.addresses.first().ok_or(io::ErrorKind::PermissionDenied)?;
        Ok(self.name.clone().unwrap_or_else(|| address.to_string()))
    }

    /// The operator's proxy, unless there is none or this is in a range that is reached directly.
    pub fn proxy<'a>(&self, sandbox: &'a SandboxState) -> Option<&'a HttpProxy> {
        let shared = &sandbox.shared;
        let is_direct = self.addresses.iter().all(|&address| shared.is_direct(address));
        shared.settings.proxy.as_ref().filter(|_| !is_direct)
    }
}

pub async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, work).await?
}

pub async fn dial(sandbox: &Arc<SandboxState>, destination: &Destination) -> io::Result<Server> {
    let socks = sandbox.rules.borrow().proxy.clone();
    let Some(socks) = socks else {
        return in_time(connect(sandbox, destination)).await.map(Server::Socket);
    };
    let (host, port) = (destination.host()?, destination.port);
    let through_socks = async {
        let addresses = dns::admitted(sandbox, &socks.host).await;
        let proxy = Destination { name: Some(socks.host.clone()), addresses, port: socks.port };
        let mut proxy = connect(sandbox, &proxy).await?;
        let Some(tls) = &socks.tls else {
            socks.tunnel(&mut proxy.stream, &host, port).await?;
            return Ok(Server::Socket(proxy));
        };
        let roots = match &tls.roots {
            Some(pem) => parse_roots(pem).into(),
            None => sandbox.shared.credentials()?.roots.clone(),
        };
        let name = tls.name.as_ref().unwrap_or(&socks.host);
        let secured = intercept::connect(metered(sandbox, proxy)?, name, roots, &[]).await?;
        Ok(Server::Tunnel(Box::new(socks.tunnel(secured, &host, port).await?)))
    };
    // Few connections come this way, and the others needn't have room for it.
    in_time(Box::pin(through_socks)).await
}

async fn connect(sandbox: &SandboxState, destination: &Destination) -> io::Result<Connection> {
    let host = destination.host()?;
    let Some(proxy) = destination.proxy(sandbox) else {
        let with_port = |&ip| SocketAddr::from((ip, destination.port));
        let addresses: Vec<_> = destination.addresses.iter().map(with_port).collect();
        return TcpStream::connect(&addresses[..]).await.map(Connection::new);
    };
    let mut connection = connect_to_proxy(sandbox, proxy).await?;
    proxy.tunnel(&mut connection.stream, &host, destination.port).await.map(|()| connection)
}

/// The operator has chosen it, so it may have any address.
pub async fn connect_to_proxy(sandbox: &SandboxState, proxy: &HttpProxy) -> io::Result<Connection> {
    let (host, port) = proxy.address();
    let addresses =
        sandbox.shared.resolver.look_up_unfiltered(host.trim_matches(['[', ']'])).await?;
    let addresses: Vec<SocketAddr> = addresses.into_iter().map(|ip| (ip, port).into()).collect();
    TcpStream::connect(&addresses[..]).await.map(Connection::new)
}
