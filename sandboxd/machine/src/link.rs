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

use parking_lot::Mutex;
use sandboxd_net::Namespace;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

/// A guest whose kernel has halted looks alive to its VMM. This breaks its streams within a minute.
/// The namespace says when the first probe is sent.
const KEEPALIVE: socket2::TcpKeepalive =
    socket2::TcpKeepalive::new().with_interval(Duration::from_secs(4));

/// Whether a guest gets CPU time. To its users it is running in each of these states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RunState {
    #[default]
    Awake,
    /// It has nothing to do, and its memory is on disk.
    Asleep,
    WaitingForMemory,
    WaitingForDisk,
}

#[derive(Clone, Debug)]
pub struct Link {
    namespace: Arc<Namespace>,
    cut: CancellationToken,
    run_state: watch::Sender<RunState>,
    /// How long the guest last took from needing to run until it ran.
    pub last_wake: Arc<Mutex<Option<Duration>>>,
}

impl Link {
    /// The link is cut when the guard is dropped. That must come before the slot is given back.
    pub fn new(namespace: Arc<Namespace>) -> (Self, DropGuard) {
        let cut = CancellationToken::new();
        (
            Self {
                namespace,
                cut: cut.clone(),
                run_state: Default::default(),
                last_wake: Arc::default(),
            },
            cut.drop_guard(),
        )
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

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn run_state(&self) -> RunState {
        *self.run_state.borrow()
    }

    pub fn set_run_state(&self, state: RunState) {
        let is_awake = state == RunState::Awake;
        if (self.run_state.send_replace(state) == RunState::Awake) != is_awake
            && let Err(error) = self.namespace.hold_probes(!is_awake)
        {
            tracing::warn!("setting when a guest's connections are probed: {error}");
        }
    }

    pub async fn awake(&self) {
        // The sender is ours, so waiting can't fail.
        let _ = self.run_state.subscribe().wait_for(|state| *state == RunState::Awake).await;
    }

    /// Gives up on `work` once the guest has been awake for `limit`.
    pub async fn timeout<T>(
        &self,
        mut limit: Duration,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut states = self.run_state.subscribe();
        let run_out = async {
            loop {
                self.awake().await;
                let began = Instant::now();
                tokio::select! {
                    () = sleep(limit) => return,
                    _ = states.wait_for(|state| *state != RunState::Awake) => {}
                }
                limit = limit.saturating_sub(began.elapsed());
            }
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = run_out => None,
        }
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
    pub fn local_port(&self) -> io::Result<u16> {
        Ok(self.tcp.local_addr()?.port())
    }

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
