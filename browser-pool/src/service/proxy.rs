//! The proxy for a context's traffic: a listener on the jail's loopback that connects to wherever
//! the sandbox's own connections would go.
//!
//! Chromium's SOCKS client supports no password, so each listener's random address serves as its
//! secret.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use guest_protocol::{CONTROL_PORT, ENVD_PORT, GUEST_IP};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use url::Url;

use super::sandbox::Sandbox;
use crate::Dial;
use crate::router::Proxy;

const MAX_PROXIES: usize = 256;
const MAX_CONNECTIONS: usize = 512;
const BUFFER_BYTES: usize = 32 << 10;

const VERSION: u8 = 5;
const CONNECT: u8 = 1;
const SUCCEEDED: u8 = 0;
const REFUSED: u8 = 5;

#[derive(Clone)]
enum Route {
    Socks,
    /// Forwards to a proxy that a client has asked for. Chromium speaks that proxy's protocol
    /// itself.
    Fixed(String, u16),
}

pub struct Proxies {
    sandbox: Arc<Sandbox>,
    connections: Arc<Semaphore>,
    /// The URL of each listener, by the proxy that the client asked for.
    servers: Mutex<HashMap<Option<String>, String>>,
}

impl Proxies {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        Self {
            sandbox,
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            servers: Mutex::default(),
        }
    }

    pub fn get(&self, asked: Option<String>) -> Result<Proxy> {
        let mut servers = self.servers.lock();
        if let Some(server) = servers.get(&asked) {
            return Ok(Proxy { server: server.clone(), asked });
        }
        ensure!(
            servers.len() <= MAX_PROXIES,
            "This sandbox has used {MAX_PROXIES} proxies, which is the limit"
        );
        let (scheme, route) =
            asked.as_deref().map_or(Ok(("socks5".into(), Route::Socks)), parse)?;
        let [_, a, b, c] = getrandom::u32()?.to_be_bytes();
        let listener = std::net::TcpListener::bind((Ipv4Addr::new(127, a, b, c.clamp(2, 254)), 0))?;
        listener.set_nonblocking(true)?;
        let server = format!("{scheme}://{}", listener.local_addr()?);
        let listener = TcpListener::from_std(listener)?;
        self.sandbox.spawn_scoped(accept(
            self.sandbox.clone(),
            listener,
            route,
            self.connections.clone(),
        ));
        servers.insert(asked.clone(), server.clone());
        Ok(Proxy { server, asked })
    }
}

fn parse(server: &str) -> Result<(String, Route)> {
    let read = || {
        let url = Url::parse(&if server.contains("://") {
            server.into()
        } else {
            format!("http://{server}")
        })
        .ok()?;
        let default_port = match url.scheme() {
            "http" => 80,
            "socks" | "socks5" => 1080,
            _ => return None,
        };
        let is_plain =
            server.len() < 300 && ["", "/"].contains(&url.path()) && url.username().is_empty();
        let route = Route::Fixed(url.host_str()?.to_owned(), url.port().unwrap_or(default_port));
        is_plain.then(|| (url.scheme().to_owned(), route))
    };
    read().context(
        "The proxyServer must be one http:// or socks5:// host, with a port and no password",
    )
}

async fn accept(
    sandbox: Arc<Sandbox>,
    listener: TcpListener,
    route: Route,
    connections: Arc<Semaphore>,
) {
    loop {
        let Ok((browser, _)) = listener.accept().await else {
            // Out of descriptors, for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Ok(permit) = connections.clone().try_acquire_owned() {
            let forward = forward(sandbox.clone(), browser, route.clone());
            sandbox.spawn_scoped(async { (forward.await, permit) });
        }
    }
}

async fn forward(sandbox: Arc<Sandbox>, mut browser: TcpStream, route: Route) -> Result<()> {
    browser.set_nodelay(true)?;
    let mut server = match route {
        Route::Fixed(host, port) => dial(&sandbox, &host, port).await?,
        Route::Socks => {
            let (host, port) = read_request(&mut browser).await?;
            let server = dial(&sandbox, &host, port).await;
            let status = if server.is_ok() { SUCCEEDED } else { REFUSED };
            browser.write_all(&[VERSION, status, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
            server?
        }
    };
    // Reset on failure, because a normal close would make a truncated transfer look complete.
    let linger = |stream: &TcpStream, time| rustix::net::sockopt::set_socket_linger(stream, time);
    linger(&browser, Some(Duration::ZERO))?;
    tokio::io::copy_bidirectional_with_sizes(&mut browser, &mut server, BUFFER_BYTES, BUFFER_BYTES)
        .await?;
    Ok(linger(&browser, None)?)
}

/// RFC 1928, as far as Chromium uses it: no password, and every host as a name.
async fn read_request(browser: &mut TcpStream) -> Result<(String, u16)> {
    let mut greeting = [0; 3];
    browser.read_exact(&mut greeting).await?;
    ensure!(greeting == [VERSION, 1, 0], "that is not Chromium's greeting");
    browser.write_all(&[VERSION, 0]).await?;
    let mut head = [0; 5];
    browser.read_exact(&mut head).await?;
    let [VERSION, CONNECT, 0, 3, length] = head else { bail!("that is not Chromium's request") };
    let mut host = vec![0; length.into()];
    browser.read_exact(&mut host).await?;
    Ok((String::from_utf8(host)?, browser.read_u16().await?))
}

async fn dial(sandbox: &Sandbox, host: &str, port: u16) -> Result<TcpStream> {
    // What comes to this port is TLS, which the sandbox's server doesn't speak.
    let local_port = preview_port(host, &sandbox.preview_suffix).filter(|_| port != 443);
    if let Some(port) = local_port.or(is_local(host, sandbox.id()).then_some(port)) {
        // These ports run commands for whoever reaches them, and any web page could try.
        ensure!(
            ![CONTROL_PORT, ENVD_PORT].contains(&port),
            "the agent's ports are closed to pages"
        );
        return sandbox.dial(Dial::Localhost(port)).await;
    }
    let mut egress = sandbox.dial(Dial::Egress).await?;
    sandboxd_net::egress::dial_by_name(&mut egress, host, port).await?;
    Ok(egress)
}

/// The port that a host such as `8000-<id>.<domain>` stands for. Chromium gives it in lower case.
pub fn preview_port(host: &str, suffix: &str) -> Option<u16> {
    host.strip_suffix(suffix)?.parse().ok()
}

fn is_local(host: &str, hostname: &str) -> bool {
    let host = host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_unspecified() || ip == GUEST_IP,
        Ok(IpAddr::V6(ip)) => [Ipv6Addr::LOCALHOST, Ipv6Addr::UNSPECIFIED].contains(&ip),
        Err(_) => host == hostname || host.rsplit('.').next() == Some("localhost"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_for_this_machine_is_the_sandbox() {
        for host in
            ["localhost", "App.LOCALHOST.", "127.8.0.1", "[::1]", "::ffff:7f00:1", "0.0.0.0", "id"]
        {
            assert!(is_local(host, "id"), "{host}");
        }
        for host in ["localhost.org", "notlocalhost", "169.254.0.22", "other-id"] {
            assert!(!is_local(host, "id"), "{host}");
        }
    }

    #[test]
    fn only_its_own_preview_host_names_a_port() {
        let hosts =
            ["80-id.a.org", "80-id.b.org", "80-other.a.org", "a.80-id.a.org", "80-id.a.org.b"];
        assert_eq!(
            hosts.map(|it| preview_port(it, "-id.a.org")),
            [Some(80), None, None, None, None]
        );
    }

    #[test]
    fn a_proxy_is_one_host() {
        for server in ["p.org:3128", "http://p.org/", "socks5://[::1]:1"] {
            assert!(parse(server).is_ok(), "{server}");
        }
        for server in
            ["direct://", "http=a:1;https=b:2", "a:1,direct://", "https://p.org", "http://u:p@a"]
        {
            assert!(parse(server).is_err(), "{server}");
        }
    }
}
