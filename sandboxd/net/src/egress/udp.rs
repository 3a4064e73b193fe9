//! Forwards a guest's UDP. A datagram that is denied is dropped.
//!
//! A reply must seem to come from the address and port that the guest wrote to. A UDP socket can
//! choose only the address, so replies leave through a raw socket.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::dns;
use super::raw::send_from;
use super::report::Activity;
use super::sandbox::SandboxState;
use super::window::Direction;

const MAX_DATAGRAM_BYTES: usize = 65_535;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many datagrams may wait in one flow.
const FLOW_QUEUE: usize = 16;
/// The limit on one sandbox's flows. Each flow takes one of the host's ephemeral ports, of which
/// Linux has 28,232 by default.
const MAX_FLOWS: usize = 128;
/// The limit on the flows of all of a team's sandboxes together.
static PORTS: Semaphore = Semaphore::const_new(4096);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flow {
    guest_port: u16,
    target: SocketAddrV4,
}

/// Receives the guest's datagrams. Dropping this future ends all its flows.
pub async fn receive(sandbox: Arc<SandboxState>, socket: UdpSocket, raw: OwnedFd) {
    let raw = Arc::new(raw);
    let mut flows: HashMap<Flow, mpsc::Sender<Vec<u8>>> = HashMap::new();
    let mut tasks = JoinSet::new();
    loop {
        let Ok((flow, datagram)) = socket.async_io(Interest::READABLE, || read(&socket)).await
        else {
            continue;
        };
        sandbox.outbound.acquire(datagram.len()).await;
        while tasks.try_join_next().is_some() {}
        let (sandbox, raw) = (sandbox.clone(), raw.clone());

        if flow.target == guest_protocol::UNSEEN_EXITS {
            if let Ok(exit) = serde_json::from_slice(&datagram) {
                sandbox.reporter.note(Activity::Exit(exit));
            }
            continue;
        }
        if flow.target == dns::ADDRESS {
            let Some(permit) = sandbox.permit() else { continue };
            tasks.spawn(async move {
                if let Some(answer) = dns::answer(&sandbox, &datagram, true).await {
                    let _ = reply(&raw, flow, &answer);
                }
                drop(permit);
            });
            continue;
        }
        if flows.get(&flow).is_none_or(mpsc::Sender::is_closed) {
            let Some(permit) = sandbox.permit() else { continue };
            flows.retain(|_, sender| !sender.is_closed());
            if flows.len() == MAX_FLOWS {
                continue;
            }
            let (sender, datagrams) = mpsc::channel(FLOW_QUEUE);
            flows.insert(flow, sender);
            tasks.spawn(async move {
                if sandbox.admits_datagrams(*flow.target.ip(), Some(flow.target.port())).await {
                    tokio::select! {
                        biased;
                        () = sandbox.revoked(|rules| rules.allow_address(*flow.target.ip())) => {}
                        _ = forward(&sandbox, flow, datagrams, &raw) => {}
                    }
                }
                drop(permit);
            });
        }
        // A full queue holds back the reader, and the kernel drops what then doesn't fit.
        let _ = flows[&flow].send(datagram).await;
    }
}

async fn forward(
    sandbox: &SandboxState,
    flow: Flow,
    mut datagrams: mpsc::Receiver<Vec<u8>>,
    raw: &OwnedFd,
) -> io::Result<()> {
    let _port = PORTS.try_acquire().map_err(io::Error::other)?;
    let server = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    // From here on the kernel drops whatever others send to this socket.
    server.connect(flow.target).await?;
    loop {
        tokio::select! {
            Some(datagram) = datagrams.recv() => sandbox.reporter.count(Direction::Send, server.send(&datagram).await?),
            ready = server.readable() => {
                ready?;
                let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
                if server.try_recv_buf_from(&mut datagram).is_ok_and(|(_, from)| from == flow.target.into()) {
                    sandbox.pay(Direction::Receive, datagram.len()).await;
                    let _ = reply(raw, flow, &datagram);
                }
            }
            () = tokio::time::sleep(IDLE_TIMEOUT) => return Ok(()),
        }
    }
}

fn read(socket: &UdpSocket) -> io::Result<(Flow, Vec<u8>)> {
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    let mut space = nix::cmsg_space!(libc::sockaddr_in);
    let buffers = &mut [IoSliceMut::new(&mut buffer)];
    let message =
        recvmsg::<SockaddrIn>(socket.as_raw_fd(), buffers, Some(&mut space), MsgFlags::empty())?;
    let target = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4OrigDstAddr(target) => Some(SockaddrIn::from(target).into()),
        _ => None,
    });
    let (source, target) = message.address.zip(target).ok_or(io::ErrorKind::InvalidData)?;
    let length = message.bytes;
    Ok((Flow { guest_port: source.port(), target }, buffer[..length].to_vec()))
}

fn reply(raw: &OwnedFd, flow: Flow, payload: &[u8]) -> io::Result<()> {
    let length = u16::try_from(payload.len() + 8).map_err(io::Error::other)?;
    // Over IPv4, a checksum of zero means that there is none.
    let header = [flow.target.port(), flow.guest_port, length, 0].map(u16::to_be_bytes);
    send_from(*flow.target.ip(), raw, &[IoSlice::new(header.as_flattened()), IoSlice::new(payload)])
}
