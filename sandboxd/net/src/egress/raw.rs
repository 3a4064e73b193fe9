//! Sends a guest packets that seem to come from the address that it wrote to.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;

use guest_protocol::GUEST_IP;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrIn, sendmsg};

/// Sends `parts` as one packet of the raw socket's protocol, without blocking. If the guest doesn't
/// read, this fails and the packet is lost.
pub fn send_from(source: Ipv4Addr, raw: &impl AsRawFd, parts: &[IoSlice]) -> io::Result<()> {
    let source = libc::in_pktinfo {
        ipi_ifindex: 0,
        ipi_spec_dst: libc::in_addr { s_addr: source.to_bits().to_be() },
        ipi_addr: libc::in_addr { s_addr: 0 },
    };
    sendmsg(
        raw.as_raw_fd(),
        parts,
        &[ControlMessage::Ipv4PacketInfo(&source)],
        MsgFlags::MSG_DONTWAIT,
        Some(&SockaddrIn::from(SocketAddrV4::new(GUEST_IP, 0))),
    )?;
    Ok(())
}
