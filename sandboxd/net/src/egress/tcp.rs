//! Forwards a guest's TCP connections. A connection that is denied, or fails, is reset.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use guest_protocol::BROWSER;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::sandbox::SandboxState;
use super::sniff::{Sniffed, sniff};
use super::window::{Direction, Window};
use super::{Rules, by_name, dns};
use crate::namespace::INTERCEPT;

const CHUNK_BYTES: usize = 64 << 10;
/// Limits what the kernel buffers for a peer that has stopped reading, because that uses the host's
/// memory.
const UNSENT_BYTES: u32 = 128 << 10;
const MAX_GREETING_BYTES: usize = 32 << 10;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));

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

/// A stream that is reset when dropped, unless it ended cleanly. A normal close would make a
/// truncated transfer look complete.
struct Connection {
    stream: TcpStream,
    ended_cleanly: bool,
}

impl Connection {
    fn new(stream: TcpStream) -> Self {
        Self { stream, ended_cleanly: false }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.ended_cleanly {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

async fn forward(sandbox: &SandboxState, mut guest: Connection) -> io::Result<()> {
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
    let (name, addresses) = if sandbox.allows(*target.ip()) {
        let open = sandbox.shared.filter.admits(*target.ip()).await;
        (None, Vec::from_iter(open.then_some(*target.ip())))
    } else if sandbox.rules.borrow().have_domains() {
        let name = timeout(GREETING_TIMEOUT, read_name(&mut guest.stream, &mut greeting)).await??;
        if !sandbox.rules.borrow().allow_domain(&name) {
            return Err(denied());
        }
        // The guest chose both the name and the address, and only the name is allowed. So resolve
        // the name here and ignore the guest's address.
        let addresses = dns::addresses(sandbox, &name).await;
        (Some(name), addresses)
    } else {
        return Err(denied());
    };

    let is_allowed = |rules: &Rules| {
        rules.allow_address(*target.ip())
            || name.as_ref().is_some_and(|name| rules.allow_domain(name))
    };
    let forward =
        async { relay(sandbox, guest, &greeting, dial(&addresses, target.port()).await?).await };
    while_allowed(sandbox, is_allowed, forward).await
}

async fn forward_by_name(sandbox: &SandboxState, mut browser: Connection) -> io::Result<()> {
    let (host, port) =
        timeout(GREETING_TIMEOUT, by_name::read_request(&mut browser.stream)).await??;
    let server = dial(&by_name::addresses(sandbox, &host).await, port).await?;
    let SocketAddr::V4(target) = server.stream.peer_addr()? else {
        return Err(denied());
    };
    let is_allowed = |rules: &Rules| rules.allow_address(*target.ip()) || rules.allow_domain(&host);
    let forward = async {
        browser.stream.write_u8(by_name::CONNECTED).await?;
        relay(sandbox, browser, &[], server).await
    };
    while_allowed(sandbox, is_allowed, forward).await
}

async fn while_allowed(
    sandbox: &SandboxState,
    is_allowed: impl Fn(&Rules) -> bool,
    forward: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    tokio::select! {
        biased;
        () = sandbox.revoked(is_allowed) => Err(denied()),
        result = forward => result,
    }
}

async fn dial(addresses: &[Ipv4Addr], port: u16) -> io::Result<Connection> {
    if addresses.is_empty() {
        return Err(denied());
    }
    let addresses: Vec<SocketAddr> = addresses.iter().map(|&ip| (ip, port).into()).collect();
    Ok(Connection::new(timeout(DIAL_TIMEOUT, TcpStream::connect(&addresses[..])).await??))
}

async fn read_name(guest: &mut TcpStream, greeting: &mut Vec<u8>) -> io::Result<String> {
    greeting.reserve(4096);
    while greeting.len() < MAX_GREETING_BYTES && guest.read_buf(greeting).await? > 0 {
        match sniff(greeting) {
            Sniffed::Name(name) => return Ok(name),
            Sniffed::Nameless => break,
            Sniffed::NeedMore => {}
        }
    }
    Err(denied())
}

async fn relay(
    sandbox: &SandboxState,
    mut guest: Connection,
    greeting: &[u8],
    mut server: Connection,
) -> io::Result<()> {
    for stream in [&guest.stream, &server.stream] {
        stream.set_nodelay(true)?;
        SockRef::from(stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    }
    SockRef::from(&server.stream).set_tcp_keepalive(&KEEPALIVE)?;
    // Its namespace says when the guest is probed.
    SockRef::from(&guest.stream).set_keepalive(true)?;
    // The hop to the guest has low latency, so a small window costs no throughput.
    SockRef::from(&guest.stream).set_recv_buffer_size(2 * CHUNK_BYTES)?;
    sandbox.outbound.acquire(greeting.len()).await;
    server.stream.write_all(greeting).await?;

    let (from_guest, to_guest) = guest.stream.split();
    let (from_server, to_server) = server.stream.split();
    tokio::try_join!(
        copy_throttled(from_guest, to_server, sandbox, Direction::Send),
        copy_throttled(from_server, to_guest, sandbox, Direction::Receive)
    )?;
    (guest.ended_cleanly, server.ended_cleanly) = (true, true);
    Ok(())
}

async fn copy_throttled(
    from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    sandbox: &SandboxState,
    direction: Direction,
) -> io::Result<()> {
    let mut window = Window::new(direction, &sandbox.buffer_growth);
    loop {
        // Allocate only once there is data, so that an idle connection holds no buffer.
        from.readable().await?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match from.try_read_buf(&mut chunk) {
            Ok(0) => break,
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(error) => return Err(error),
        }
        let (server, throttle) = match direction {
            Direction::Send => (to.as_ref(), &sandbox.outbound),
            Direction::Receive => (from.as_ref(), &sandbox.inbound),
        };
        window.passed(server, chunk.len())?;
        throttle.acquire(chunk.len()).await;
        to.write_all(&chunk).await?;
    }
    let shut = to.shutdown().await;
    // The other side may have sent all that it had and gone.
    shut.or_else(
        |error| if error.kind() == io::ErrorKind::NotConnected { Ok(()) } else { Err(error) },
    )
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
