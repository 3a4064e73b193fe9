//! Packet sockets, which see copies of the packets on a network link.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::check;

/// Opens a socket that gets each packet that crosses the link, in either direction, without its
/// Ethernet header. Closing it blocks for some milliseconds.
pub fn listen(link_index: u32) -> io::Result<OwnedFd> {
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: it takes only numbers.
    let fd = check(unsafe { libc::socket(libc::AF_PACKET, kind, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(fd.cast_signed()) };
    let number = |value: libc::c_int| u16::try_from(value).expect("these constants are small");
    let address = libc::sockaddr_ll {
        sll_family: number(libc::AF_PACKET),
        sll_protocol: number(libc::ETH_P_ALL).to_be(),
        sll_ifindex: link_index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = size_of_val(&address).try_into().expect("an address is short");
    // SAFETY: the kernel reads `size` bytes of `address`.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) })?;
    Ok(socket)
}
