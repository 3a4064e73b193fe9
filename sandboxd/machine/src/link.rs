//! Connections to one guest, which all fail the moment that it ends.
//!
//! A killed VM sends no reset, so its connections would hang. And the slot's next guest has the
//! same address, so a connection made late would reach another tenant.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use sandboxd_net::Namespace;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

/// A guest whose kernel has halted looks alive to its VMM. This breaks its streams within a minute.
const KEEPALIVE: socket2::TcpKeepalive = socket2::TcpKeepalive::new()
    .with_time(Duration::from_secs(20))
    .with_interval(Duration::from_secs(4));

#[derive(Clone, Debug)]
pub struct Link {
    namespace: Arc<Namespace>,
    cut: CancellationToken,
}

impl Link {
    /// The link is cut when the guard is dropped. That must come before the slot is given back.
    pub fn new(namespace: Arc<Namespace>) -> (Self, DropGuard) {
        let cut = CancellationToken::new();
        (Self { namespace, cut: cut.clone() }, cut.drop_guard())
    }

    pub async fn connect(&self, port: u16) -> io::Result<Stream> {
        self.open(self.namespace.connect(port)).await
    }

    pub async fn connect_to_egress(&self) -> io::Result<Stream> {
        self.open(self.namespace.connect_to_egress()).await
    }

    async fn open(
        &self,
        connect: impl Future<Output = io::Result<TcpStream>>,
    ) -> io::Result<Stream> {
        let tcp = self.cut.run_until_cancelled(connect).await.ok_or_else(ended)??;
        socket2::SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(Stream { tcp, cut: Box::pin(self.cut.clone().cancelled_owned()) })
    }

    pub async fn ended(&self) {
        self.cut.cancelled().await;
    }
}

#[derive(Debug)]
pub struct Stream {
    tcp: TcpStream,
    cut: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Stream {
    /// For a guest that may be paused for long, and then answers no probe.
    pub fn stop_probing(&self) -> io::Result<()> {
        socket2::SockRef::from(&self.tcp).set_keepalive(false)
    }

    /// Makes closing send a reset, which leaves no state on either side.
    pub fn close_abruptly(&self) -> io::Result<()> {
        socket2::SockRef::from(&self.tcp).set_linger(Some(Duration::ZERO))
    }

    pub fn close_gracefully(&self) -> io::Result<()> {
        socket2::SockRef::from(&self.tcp).set_linger(None)
    }

    /// Whoever takes it must close it when the guest ends.
    pub fn hand_over(self) -> io::Result<OwnedFd> {
        self.close_abruptly()?;
        Ok(self.tcp.into_std()?.into())
    }

    fn live(&mut self, context: &mut Context) -> io::Result<Pin<&mut TcpStream>> {
        if self.cut.as_mut().poll(context).is_ready() {
            self.close_abruptly()?;
            return Err(ended());
        }
        Ok(Pin::new(&mut self.tcp))
    }
}

fn ended() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the sandbox has ended")
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.live(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.live(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.live(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.live(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.live(context)?.poll_shutdown(context)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }
}
