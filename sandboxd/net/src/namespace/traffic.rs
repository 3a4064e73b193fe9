//! Notices packets for a guest that sleeps. They wait in its tap or its sockets meanwhile.

use std::io;
use std::os::fd::OwnedFd;

use nix::net::if_::if_nametoindex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Namespace, TAP};

/// Enough for the longest IP header, and the ports that follow it.
const HEAD_BYTES: usize = 64;

#[derive(Debug)]
pub struct TrafficWatch {
    socket: Option<AsyncFd<OwnedFd>>,
    /// The host's port of a connection whose packets don't count.
    pub ignored_port: Option<u16>,
}

impl Namespace {
    /// Watches the packets that pass between the guest and the host from now on.
    pub fn watch_traffic(&self) -> io::Result<TrafficWatch> {
        let socket = self.enter(|| sandboxd_sys::packet::listen(if_nametoindex(TAP)?))?;
        Ok(TrafficWatch { socket: Some(crate::register(socket)?), ignored_port: None })
    }
}

impl TrafficWatch {
    /// Resolves when a packet has passed, or if that can no longer be told.
    pub async fn next(&self) {
        let (socket, mut head) =
            (self.socket.as_ref().expect("only a drop takes it"), [0; HEAD_BYTES]);
        loop {
            let read = |socket: &OwnedFd| Ok(rustix::io::read(socket, &mut head)?);
            match socket.async_io(Interest::READABLE, read).await {
                Ok(length) if self.is_ignored(&head[..length]) => {}
                _ => return,
            }
        }
    }

    fn is_ignored(&self, packet: &[u8]) -> bool {
        let is_tcp = packet.get(9).is_some_and(|&it| i32::from(it) == libc::IPPROTO_TCP);
        let ports = packet.first().and_then(|first| packet.get(usize::from(first & 15) * 4..));
        let ports = ports.unwrap_or_default().as_chunks().0.iter().take(2);
        is_tcp
            && ports.map(|&port| u16::from_be_bytes(port)).any(|it| Some(it) == self.ignored_port)
    }
}

impl Drop for TrafficWatch {
    fn drop(&mut self) {
        // Closing it waits until no CPU can be using it.
        let socket = self.socket.take().map(AsyncFd::into_inner);
        tokio::task::spawn_blocking(move || drop(socket));
    }
}
