//! Decides where a guest's TCP connections go. A connection that is denied, or fails, is reset.

use std::io::{self, Cursor};
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use guest_protocol::BROWSER;
use hyper::http::request::Parts;
use hyper::{StatusCode, header};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::dial::{Destination, Server, connect_to_proxy, dial, in_time};
use super::http::Route;
use super::mask::Mask;
use super::proxy::HttpProxy;
use super::relay::{Connection, Stream, metered, relay, tune_guest};
use super::report::{Activity, Protocol};
use super::rules::host_name;
use super::sandbox::SandboxState;
use super::sniff::{Sniffed, is_tls, sniff};
use super::{Rules, by_name, dns, http, intercept};
use crate::namespace::INTERCEPT;

const MAX_GREETING_BYTES: usize = 32 << 10;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// On these, the client speaks first and names the host.
const WEB_PORTS: [u16; 2] = [80, 443];

/// Accepts the guest's connections. Dropping this future closes them all.
pub async fn accept(sandbox: Arc<SandboxState>, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        let Ok((guest, _)) = accepted else {
            // Out of descriptors, for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let guest = Connection::new(guest);
        if let Some(permit) = sandbox.permit() {
            let sandbox = sandbox.clone();
            connections.spawn(async move {
                if let Err(error) = forward(&sandbox, guest).await {
                    tracing::debug!("a connection from a sandbox ended: {error}");
                }
                drop(permit);
            });
        }
    }
}

async fn forward(sandbox: &Arc<SandboxState>, mut guest: Connection) -> io::Result<()> {
    // Under tproxy, our end of the socket has the address that the guest dialled.
    let SocketAddr::V4(target) = guest.stream.local_addr()? else {
        return Err(denied());
    };
    if target == dns::ADDRESS {
        serve_dns(sandbox, &mut guest.stream).await?;
        guest.ended_cleanly = true;
        return Ok(());
    }
    if target == BROWSER {
        let connection = guest.stream.as_fd().try_clone_to_owned()?;
        guest.ended_cleanly = sandbox.browser_connections.try_send(connection).is_ok();
        return Ok(());
    }
    if target == INTERCEPT {
        return forward_by_name(sandbox, guest).await;
    }

    let mut greeting = Vec::new();
    let name = match needs_name(sandbox, target) {
        true => read_name(&mut guest.stream, &mut greeting).await,
        false => None,
    };
    let is_intercepted = |name: &&String| {
        is_tls(&greeting) && sandbox.rules.borrow().injection.covers(name, target.port())
    };
    let intercepted = name.as_ref().filter(is_intercepted);
    let destination = match &name {
        // The guest chose both the name and the address. Where the name counts, it is resolved here
        // and the guest's address is ignored.
        Some(name) if intercepted.is_some() || counts_by_name(sandbox, name, target) => {
            by_name::destination(sandbox, name, target.port()).await
        }
        _ => {
            let is_open =
                sandbox.allows(*target.ip()) && sandbox.shared.filter.admits(*target.ip()).await;
            let addresses = Vec::from_iter(is_open.then_some(*target.ip()));
            Destination { name: None, addresses, port: target.port() }
        }
    };
    sandbox.reporter.note(Activity::Connection {
        protocol: Protocol::Tcp,
        host: name.clone().or_else(|| sandbox.name_of(*target.ip())),
        address: Some(*destination.addresses.first().unwrap_or(target.ip())),
        port: Some(target.port()),
        is_allowed: !destination.addresses.is_empty(),
    });

    let forward = async {
        let is_plain_http =
            name.is_some() && !is_tls(&greeting) && sandbox.rules.borrow().proxy.is_none();
        match (intercepted, destination.proxy(sandbox).filter(|_| is_plain_http), &destination.name)
        {
            (Some(name), ..) => {
                let _permit = sandbox.permit_to_parse()?;
                let serve = |guest| intercept::serve(sandbox, guest, name, &destination);
                Box::pin(as_stream(guest, greeting.clone(), serve)).await
            }
            (None, Some(proxy), Some(name)) => {
                let _permit = sandbox.permit_to_parse()?;
                let serve = |guest| ask_proxy(sandbox, guest, proxy, name, target.port());
                Box::pin(as_stream(guest, greeting.clone(), serve)).await
            }
            _ => pass(sandbox, guest, &greeting, dial(sandbox, &destination).await?).await,
        }
    };
    while_allowed(sandbox, &destination, forward).await
}

/// Otherwise nothing is read before the server is connected, since that may speak first.
fn needs_name(sandbox: &SandboxState, target: SocketAddrV4) -> bool {
    let (rules, is_web) = (sandbox.rules.borrow(), WEB_PORTS.contains(&target.port()));
    match rules.allow_address(*target.ip()) {
        true => {
            rules.injection.has_port(target.port())
                || *target.ip() == dns::BEHIND_PROXY
                || (is_web && !sandbox.shared.is_direct(*target.ip()))
                || (is_web && rules.proxy.is_some() && rules.have_domains())
        }
        false => rules.have_domains(),
    }
}

fn counts_by_name(sandbox: &SandboxState, name: &str, target: SocketAddrV4) -> bool {
    let rules = sandbox.rules.borrow();
    match rules.allow_address(*target.ip()) {
        true => {
            !sandbox.shared.is_direct(*target.ip())
                || (rules.proxy.is_some() && rules.allow_domain(name))
        }
        false => rules.allow_domain(name),
    }
}

/// The browser trusts no authority of ours, so its TLS is never opened.
async fn forward_by_name(sandbox: &Arc<SandboxState>, mut browser: Connection) -> io::Result<()> {
    let (host, port) =
        timeout(GREETING_TIMEOUT, by_name::read_request(&mut browser.stream)).await??;
    let destination = by_name::destination(sandbox, &host, port).await;
    sandbox.reporter.note(Activity::Connection {
        protocol: Protocol::Browser,
        host: host_name(&host),
        address: destination.addresses.first().copied().or(host.parse().ok()),
        port: Some(port),
        is_allowed: !destination.addresses.is_empty(),
    });
    let forward = async {
        if let (Some(proxy), 80) = (destination.proxy(sandbox), port)
            && sandbox.rules.borrow().proxy.is_none()
        {
            let _permit = sandbox.permit_to_parse()?;
            browser.stream.write_u8(by_name::CONNECTED).await?;
            let serve = |browser| ask_proxy(sandbox, browser, proxy, &host, port);
            return Box::pin(as_stream(browser, Vec::new(), serve)).await;
        }
        let server = dial(sandbox, &destination).await?;
        browser.stream.write_u8(by_name::CONNECTED).await?;
        pass(sandbox, browser, &[], server).await
    };
    while_allowed(sandbox, &destination, forward).await
}

/// A connection also ends when the sandbox gets another proxy, which it would go around.
async fn while_allowed(
    sandbox: &SandboxState,
    Destination { name, addresses, .. }: &Destination,
    forward: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    let proxy = sandbox.rules.borrow().proxy.clone();
    let is_allowed = |rules: &Rules| {
        let by_name = name.as_ref().is_some_and(|name| rules.allow_domain(name));
        !addresses.is_empty()
            && rules.proxy == proxy
            && (by_name || addresses.iter().all(|&address| rules.allow_address(address)))
    };
    tokio::select! {
        biased;
        () = sandbox.revoked(is_allowed) => Err(denied()),
        result = forward => result,
    }
}

async fn pass(
    sandbox: &SandboxState,
    guest: Connection,
    greeting: &[u8],
    server: Server,
) -> io::Result<()> {
    match server {
        Server::Socket(server) => relay(sandbox, guest, greeting, server).await,
        Server::Tunnel(mut server) => {
            let copy = async |mut guest| {
                tokio::io::copy_bidirectional(&mut guest, &mut server).await.map(drop)
            };
            Box::pin(as_stream(guest, greeting.into(), copy)).await
        }
    }
}

/// Gives `serve` all that the guest sends, from the start of its greeting.
async fn as_stream<F: Future<Output = io::Result<()>>>(
    mut guest: Connection,
    greeting: Vec<u8>,
    serve: impl FnOnce(Box<dyn Stream>) -> F,
) -> io::Result<()> {
    tune_guest(&guest.stream)?;
    let (reader, writer) =
        TcpStream::from_std(SockRef::from(&guest.stream).try_clone()?.into())?.into_split();
    serve(Box::new(tokio::io::join(Cursor::new(greeting).chain(reader), writer))).await?;
    guest.ended_cleanly = true;
    Ok(())
}

/// Most proxies allow no tunnel for plain HTTP, and want each request with its whole URL.
async fn ask_proxy(
    sandbox: &Arc<SandboxState>,
    guest: impl Stream,
    proxy: &HttpProxy,
    host: &str,
    port: u16,
) -> io::Result<()> {
    let server =
        in_time(connect_to_proxy(sandbox, proxy)).await.and_then(|it| metered(sandbox, it));
    let origin =
        if port == 80 { format!("http://{host}") } else { format!("http://{host}:{port}") };
    let login = proxy.authorization();
    let prepare = move |head: &mut Parts| {
        let path = head.uri.path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/'));
        let url = format!("{origin}{}", path.unwrap_or("/")).parse();
        head.uri = url.map_err(|_| (StatusCode::BAD_REQUEST, "the URL is not valid".into()))?;
        head.headers.remove(header::PROXY_AUTHORIZATION);
        let value = login.as_ref().and_then(|it| it.parse().ok());
        head.headers.extend(value.map(|value| (header::PROXY_AUTHORIZATION, value)));
        let hidden = login
            .iter()
            .flat_map(|it| [it.trim_start_matches("Basic ").trim_end_matches('=').into()]);
        Ok(Mask::new(hidden).only_for_errors())
    };
    http::relay(guest, server, Route { host: host.into(), is_http2: false, prepare }).await
}

async fn read_name(guest: &mut TcpStream, greeting: &mut Vec<u8>) -> Option<String> {
    greeting.reserve(4096);
    let read = async {
        while greeting.len() < MAX_GREETING_BYTES && guest.read_buf(greeting).await.ok()? > 0 {
            match sniff(greeting) {
                Sniffed::Name(name) => return host_name(&name),
                Sniffed::Nameless => break,
                Sniffed::NeedMore => {}
            }
        }
        None
    };
    timeout(GREETING_TIMEOUT, read).await.ok()?
}

async fn serve_dns(sandbox: &SandboxState, guest: &mut TcpStream) -> io::Result<()> {
    while let Ok(Ok(length)) = timeout(DNS_IDLE_TIMEOUT, guest.read_u16()).await {
        let mut query = vec![0; length.into()];
        timeout(DNS_IDLE_TIMEOUT, guest.read_exact(&mut query)).await??;
        sandbox.outbound.acquire(query.len()).await;
        let reply = dns::answer(sandbox, &query, false).await.ok_or(io::ErrorKind::InvalidData)?;
        let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
        guest.write_all(&[&length.to_be_bytes()[..], &reply].concat()).await?;
    }
    Ok(())
}

fn denied() -> io::Error {
    io::ErrorKind::PermissionDenied.into()
}
