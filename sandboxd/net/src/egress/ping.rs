//! Forwards a guest's pings, and no other ICMP. One that is denied is dropped.
//!
//! They leave through Linux's unprivileged ICMP sockets, which can send nothing but echo requests,
//! and get only their own replies. The kernel gives each such socket an identifier of its own.

use std::io::{self, IoSlice};
use std::net::Ipv4Addr;
use std::sync::{Arc, Once};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::raw::send_from;
use super::sandbox::SandboxState;
use super::window::Direction;

const ECHO_REQUEST: u8 = 8;
const HEADER_BYTES: usize = 8;
const CHECKSUM: std::ops::Range<usize> = 2..4;
const IDENTIFIER: std::ops::Range<usize> = 4..6;
const MAX_PACKET_BYTES: usize = 65_535;
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// How many of one sandbox's pings may wait for a reply.
const MAX_WAITING: usize = 32;
/// The limit for all of a team's sandboxes together. The host has 65,535 identifiers.
static IDENTIFIERS: Semaphore = Semaphore::const_new(4096);

/// `raw` is a raw ICMP socket in the guest's namespace. Dropping this future ends all its pings.
pub async fn receive(sandbox: Arc<SandboxState>, raw: UdpSocket) {
    let (raw, mut waiting) = (Arc::new(raw), JoinSet::new());
    while raw.readable().await.is_ok() {
        let Some((target, request)) = read(&raw) else { continue };
        sandbox.outbound.acquire(request.len()).await;
        while waiting.try_join_next().is_some() {}
        if waiting.len() < MAX_WAITING
            && let (Some(own), Ok(shared)) = (sandbox.permit(), IDENTIFIERS.try_acquire())
        {
            let (sandbox, raw) = (sandbox.clone(), raw.clone());
            waiting.spawn(async move {
                let _ = timeout(REPLY_TIMEOUT, forward(&sandbox, target, request, &raw)).await;
                drop((own, shared));
            });
        }
    }
}

fn read(raw: &UdpSocket) -> Option<(Ipv4Addr, Vec<u8>)> {
    let mut packet = [0; MAX_PACKET_BYTES];
    let length = raw.try_recv(&mut packet).ok()?;
    parse_request(&packet[..length]).map(|(target, request)| (target, request.to_vec()))
}

/// Returns the destination and the ICMP message of an IPv4 packet, if that is an echo request.
fn parse_request(packet: &[u8]) -> Option<(Ipv4Addr, &[u8])> {
    let target: [u8; 4] = *packet.get(16..)?.first_chunk()?;
    let message = packet.get(usize::from(packet[0] & 0xf) * 4..)?;
    (message.len() >= HEADER_BYTES && message[0] == ECHO_REQUEST).then(|| (target.into(), message))
}

async fn forward(
    sandbox: &SandboxState,
    target: Ipv4Addr,
    request: Vec<u8>,
    raw: &UdpSocket,
) -> io::Result<()> {
    if !sandbox.admits_datagrams(target, None).await {
        return Ok(());
    }
    let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), Some(Protocol::ICMPV4));
    let socket = UdpSocket::from_std(socket.inspect_err(explain_refusal)?.into())?;
    socket.send_to(&request, (target, 0)).await?;
    let mut reply = vec![0; request.len()];
    // The socket gets every reply that has its identifier, whoever has sent it.
    while socket.recv_from(&mut reply).await? != (request.len(), (target, 0).into()) {}
    reply[IDENTIFIER].copy_from_slice(&request[IDENTIFIER]);
    set_checksum(&mut reply);
    sandbox.reporter.count(Direction::Send, request.len());
    sandbox.pay(Direction::Receive, reply.len()).await;
    send_from(target, raw, &[IoSlice::new(&reply)])
}

fn explain_refusal(error: &io::Error) {
    static ONCE: Once = Once::new();
    if error.kind() == io::ErrorKind::PermissionDenied {
        ONCE.call_once(|| {
            tracing::warn!(
                "a sandbox's ping was dropped, since the host allows no unprivileged ICMP sockets; \
                 to allow them, run `sysctl net.ipv4.ping_group_range='0 2147483647'`"
            );
        });
    }
}

/// The Internet checksum, of RFC 1071.
fn set_checksum(message: &mut [u8]) {
    message[CHECKSUM].fill(0);
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
    let sum = message.chunks(2).map(word).fold(0_u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    message[CHECKSUM].copy_from_slice(&(!sum).to_be_bytes());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_whole_echo_request_is_taken(
            packet in prop::collection::vec(prop_oneof![Just(8), Just(0x45), any::<u8>()], 0..80),
        ) {
            if let Some((target, message)) = parse_request(&packet) {
                prop_assert_eq!(&target.octets(), &packet[16..20]);
                prop_assert!(message.len() >= HEADER_BYTES && message[0] == ECHO_REQUEST);
            }
        }

        #[test]
        fn a_message_with_its_checksum_adds_up_to_zero(
            mut message in prop::collection::vec(any::<u8>(), HEADER_BYTES..100),
        ) {
            set_checksum(&mut message);
            let weigh = |(at, &byte): (usize, &u8)| u32::from(byte) << (8 * (1 - at % 2));
            prop_assert_eq!(message.iter().enumerate().map(weigh).sum::<u32>() % 0xffff, 0);
        }
    }
}
