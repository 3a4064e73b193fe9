//! Passes bytes between a guest and a server, within the sandbox's limits on bandwidth and buffers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use super::sandbox::SandboxState;
use super::window::{Direction, Window};

const CHUNK_BYTES: usize = 64 << 10;
/// Limits what the kernel buffers for a peer that has stopped reading, because that uses the host's
/// memory.
const UNSENT_BYTES: u32 = 128 << 10;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));
/// How long a [`metered`] stream that is dropped gets to send what it has.
const LINGER: Duration = Duration::from_secs(1);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// A stream that is reset when dropped, unless it ended cleanly. A normal close would make a
/// truncated transfer look complete.
pub struct Connection {
    pub stream: TcpStream,
    pub ended_cleanly: bool,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, ended_cleanly: false }
    }

    fn close(mut self) {
        self.ended_cleanly = true;
        drop(self);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.ended_cleanly {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

pub fn tune_guest(guest: &TcpStream) -> io::Result<()> {
    guest.set_nodelay(true)?;
    let guest = SockRef::from(guest);
    guest.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    // Its namespace says when the guest is probed.
    guest.set_keepalive(true)?;
    // The hop to the guest has low latency, so a small window costs no throughput.
    guest.set_recv_buffer_size(2 * CHUNK_BYTES)
}

fn tune_server(server: &TcpStream) -> io::Result<()> {
    server.set_nodelay(true)?;
    SockRef::from(server).set_tcp_notsent_lowat(UNSENT_BYTES)?;
    SockRef::from(server).set_tcp_keepalive(&KEEPALIVE)
}

/// `greeting` is what has been read from the guest already.
pub async fn relay(
    sandbox: &SandboxState,
    mut guest: Connection,
    greeting: &[u8],
    mut server: Connection,
) -> io::Result<()> {
    tune_guest(&guest.stream)?;
    tune_server(&server.stream)?;
    sandbox.pay(Direction::Send, greeting.len()).await;
    server.stream.write_all(greeting).await?;

    let (from_guest, to_guest) = guest.stream.split();
    let (from_server, to_server) = server.stream.split();
    tokio::try_join!(
        send(from_guest, to_server, sandbox),
        receive(from_server, to_guest, sandbox)
    )?;
    (guest.ended_cleanly, server.ended_cleanly) = (true, true);
    Ok(())
}

/// A stream to the server for a protocol of our own, such as TLS, on which the same limits apply.
pub fn metered(
    sandbox: &Arc<SandboxState>,
    mut server: Connection,
) -> io::Result<impl Stream + use<>> {
    tune_server(&server.stream)?;
    let ((near, far), sandbox) = (tokio::io::duplex(CHUNK_BYTES), sandbox.clone());
    let dropped = CancellationToken::new();
    let guard = dropped.clone().drop_guard();
    tokio::spawn(async move {
        let ((from_near, mut to_near), (from_server, to_server)) =
            (tokio::io::split(far), server.stream.split());
        let both = async {
            // A server may answer and close before it has read all of a request.
            let inward = async {
                let received = receive(from_server, &mut to_near, &sandbox).await;
                received.and(to_near.shutdown().await)
            };
            let (sent, received) = tokio::join!(send(from_near, to_server, &sandbox), inward);
            sent.and(received).is_ok()
        };
        let given_up = async {
            dropped.cancelled().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            true = both => server.close(),
            () = given_up => {}
        }
    });
    Ok(InspectReader::new(near, move |_: &[u8]| {
        let _ = &guard;
    }))
}

trait Source {
    /// An empty chunk is the end.
    async fn chunk(&mut self) -> io::Result<Vec<u8>>;
}

impl Source for ReadHalf<'_> {
    /// It allocates only once there is data, so that an idle connection holds no buffer.
    async fn chunk(&mut self) -> io::Result<Vec<u8>> {
        loop {
            self.readable().await?;
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            match self.try_read_buf(&mut chunk) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.map(|_| chunk),
            }
        }
    }
}

impl Source for tokio::io::ReadHalf<DuplexStream> {
    async fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        self.read_buf(&mut chunk).await.map(|_| chunk)
    }
}

async fn send(
    mut from: impl Source,
    mut server: WriteHalf<'_>,
    sandbox: &SandboxState,
) -> io::Result<()> {
    let mut window = Window::new(Direction::Send, &sandbox.buffer_growth);
    loop {
        let chunk = from.chunk().await?;
        if chunk.is_empty() {
            return finish(server).await;
        }
        window.passed(server.as_ref(), chunk.len())?;
        sandbox.pay(Direction::Send, chunk.len()).await;
        server.write_all(&chunk).await?;
    }
}

async fn receive(
    mut server: ReadHalf<'_>,
    mut to: impl AsyncWrite + Unpin,
    sandbox: &SandboxState,
) -> io::Result<()> {
    let mut window = Window::new(Direction::Receive, &sandbox.buffer_growth);
    loop {
        let chunk = server.chunk().await?;
        if chunk.is_empty() {
            return finish(to).await;
        }
        window.passed(server.as_ref(), chunk.len())?;
        sandbox.pay(Direction::Receive, chunk.len()).await;
        to.write_all(&chunk).await?;
    }
}

async fn finish(mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    match to.shutdown().await {
        // The other side may have sent all that it had and gone.
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
        shut => shut,
    }
}
