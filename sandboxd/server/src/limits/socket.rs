//! A client's TCP stream. The stream itself lies in the table of connections, which may close it.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::connections::{Charge, Connection, Connections, State};

/// Limits only what the kernel has not yet sent, so a distant client still gets a full window.
const UNSENT_BYTES: u32 = 256 << 10;
/// The kernel would let a local client's buffer grow to megabytes, and that gains it nothing.
const LOOPBACK_RECEIVE_BYTES: usize = 256 << 10;
const MAX_READ_BUFFER_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct Socket {
    own: Charge,
    /// The server's read buffer, which grows with the most that a client has sent in one go.
    buffer: Charge,
    read_since_write: usize,
}

impl Socket {
    pub fn new(stream: TcpStream, address: IpAddr, all: &Arc<Connections>) -> io::Result<Self> {
        SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES)?;
        if address.to_canonical().is_loopback() {
            SockRef::from(&stream).set_recv_buffer_size(LOOPBACK_RECEIVE_BYTES)?;
        }
        let own = all.add(stream, address);
        Ok(Self { buffer: own.connection().charge(0), own, read_since_write: 0 })
    }

    pub fn connection(&self) -> &Arc<Connection> {
        self.own.connection()
    }

    /// Counts the memory that a protocol on top of it takes.
    pub fn add_protocol(&mut self, bytes: usize) {
        self.own.set(self.own.bytes() + bytes);
    }

    /// From now on, a request's head must be whole within the time limit of its first byte.
    pub fn expect_http1(&self) {
        self.connection().state.lock().is_http1 = true;
    }

    /// Waits for the first byte, and leaves it to be read.
    pub async fn peek(&self) -> io::Result<u8> {
        let mut first = [0];
        std::future::poll_fn(|context| {
            self.with(|stream| stream.poll_peek(context, &mut ReadBuf::new(&mut first)), |_| {})
        })
        .await?;
        Ok(first[0])
    }

    fn with<T>(
        &self,
        poll: impl FnOnce(Pin<&mut TcpStream>) -> Poll<io::Result<T>>,
        note: impl FnOnce(&mut State),
    ) -> Poll<io::Result<T>> {
        let mut state = self.connection().state.lock();
        let stream = state.stream.as_mut().ok_or(io::ErrorKind::ConnectionAborted)?;
        let done = ready!(poll(Pin::new(stream)));
        state.used_at = Instant::now();
        note(&mut state);
        done.into()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.connection().finish();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let note_head = |state: &mut State| {
            if state.is_http1 && state.open_requests == 0 {
                state.head_since.get_or_insert(state.used_at);
            }
        };
        ready!(self.with(|stream| stream.poll_read(context, buffer), note_head))?;
        self.read_since_write += buffer.filled().len() - before;
        let grown = self.read_since_write.min(MAX_READ_BUFFER_BYTES).max(self.buffer.bytes());
        self.buffer.set(grown);
        Ok(()).into()
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.read_since_write = 0;
        self.with(|stream| stream.poll_write(context, bytes), |_| {})
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.read_since_write = 0;
        self.with(|stream| stream.poll_write_vectored(context, slices), |_| {})
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Ok(()).into()
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_shutdown(context), |_| {})
    }
}
