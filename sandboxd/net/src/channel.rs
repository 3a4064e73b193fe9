//! JSON messages with descriptors attached, between the daemon and the processes that it starts.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// This fits in the kernel's default limit for one message.
const MAX_MESSAGE_BYTES: usize = 128 << 10;
/// The kernel's limit. A container gets a mount for each of its layers in one message.
const MAX_FDS: usize = 253;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let kind = SocketType::SEQPACKET;
    Ok(rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?)
}

/// Sends a message without ever blocking, because a less trusted process may have supplied the
/// socket.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    assert!(attached.push(SendAncillaryMessage::ScmRights(fds)), "too many descriptors");
    let json = serde_json::to_vec(message)?;
    rustix::net::sendmsg(
        socket,
        &[IoSlice::new(&json)],
        &mut attached,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )?;
    Ok(())
}

/// Fails with `UnexpectedEof` once the other side has gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let (_, length) =
        rustix::net::recv(&socket, &mut [0_u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC)?;
    let mut json = vec![0; length.min(MAX_MESSAGE_BYTES)];
    let buffers = &mut [IoSliceMut::new(&mut json)];
    let received = rustix::net::recvmsg(socket, buffers, &mut attached, RecvFlags::CMSG_CLOEXEC)?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(io::Error::other("a message was too long"));
    }
    let mut fds = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((serde_json::from_slice(&json)?, fds))
}

/// One end of a socket [`pair`], for async code.
#[derive(Debug)]
pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        crate::register(socket).map(Self)
    }

    pub async fn send(
        &self,
        message: &(impl Serialize + Sync),
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| send(socket, message, fds)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket)).await
    }

    /// Closes the channel for both sides, even if other descriptors refer to it.
    pub fn shut_down(&self) {
        // It fails only if it is closed already.
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }

    /// Resolves once the other side has closed the channel, without consuming any message.
    pub async fn closed(&self) {
        // No priority data is ever sent, so this readiness fires only on a hang-up.
        let _ = self.0.ready(Interest::PRIORITY).await;
    }
}
