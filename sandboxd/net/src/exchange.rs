//! An HTTP request over a pool of connections.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body, Bytes};
use hyper::http::Extensions;
use hyper::{Request, Response, StatusCode};
use hyper_util::client::legacy::connect::{Connect, Connected, Connection, capture_connection};
use hyper_util::client::legacy::{Client, Error};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// How long a write may be stuck on a connection that no caller waits on.
const ABANDONED_AFTER: Duration = Duration::from_millis(500);
/// A connection that is closed with more than this unsent is reset, since the kernel would keep
/// the data for minutes.
const MAX_LEFT_BYTES: usize = 16 << 10;

pub type ReplyBody = UnsyncBoxBody<Bytes, hyper::Error>;

/// Sends a request, and retires its connection if the request had a body and was rejected. A server
/// that rejects a request often leaves the body unread and then closes the connection without
/// notice, and the next request would race with that close.
pub async fn exchange<C, B>(
    client: &Client<C, B>,
    mut request: Request<B>,
) -> Result<Response<ReplyBody>, Error>
where
    C: Connect + Clone + Send + Sync + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>
        + Send
        + Unpin
        + 'static,
{
    let has_body = !request.body().is_end_stream();
    let connection = capture_connection(&mut request);
    let (mut response, mut caller) = (pin!(client.request(request)), None);
    let response = std::future::poll_fn(|context| {
        let polled = response.as_mut().poll(context);
        // The client takes another connection if the first turns out to be closed.
        caller = connection.connection_metadata().as_ref().and_then(Caller::on);
        polled
    })
    .await?;
    if has_body
        && !response.status().is_success()
        && let Some(connection) = &*connection.connection_metadata()
    {
        connection.poison();
    }
    if let (StatusCode::SWITCHING_PROTOCOLS, Some(Caller(users))) = (response.status(), &caller) {
        users.is_upgraded.store(true, Ordering::Relaxed);
    }
    let keep_caller = move |error| {
        let _ = &caller;
        error
    };
    Ok(response.map(|body| body.map_err(keep_caller).boxed_unsync()))
}

#[derive(Debug, Default)]
struct Users {
    callers: AtomicUsize,
    is_upgraded: AtomicBool,
}

/// Marks a connection as one on which somebody waits for a reply, or reads it.
struct Caller(Arc<Users>);

impl Caller {
    fn on(connection: &Connected) -> Option<Self> {
        let mut extras = Extensions::new();
        connection.get_extras(&mut extras);
        let users: Arc<Users> = extras.remove()?;
        users.callers.fetch_add(1, Ordering::Relaxed);
        Some(Self(users))
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.0.callers.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A connection for the client of [`exchange`]. hyper sends all that it has buffered before it
/// closes a connection, so a server that never reads could keep any number of them open. This one
/// fails once it is stuck and its callers have gone.
#[derive(Debug)]
pub struct PooledStream<T> {
    stream: T,
    socket_of: fn(&T) -> BorrowedFd<'_>,
    users: Arc<Users>,
    stuck: Option<Pin<Box<Sleep>>>,
}

impl<T> PooledStream<T> {
    pub fn new(stream: T, socket_of: fn(&T) -> BorrowedFd<'_>) -> Self {
        Self { stream, socket_of, users: Arc::default(), stuck: None }
    }

    fn unless_abandoned<R>(
        &mut self,
        context: &mut Context,
        written: Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        if written.is_ready() || self.users.is_upgraded.load(Ordering::Relaxed) {
            self.stuck = None;
            return written;
        }
        loop {
            let timer = self.stuck.get_or_insert_with(|| Box::pin(sleep(ABANDONED_AFTER)));
            ready!(timer.as_mut().poll(context));
            if self.users.callers.load(Ordering::Relaxed) == 0 {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.stuck = None;
        }
    }
}

impl<T> Drop for PooledStream<T> {
    fn drop(&mut self) {
        let socket = (self.socket_of)(&self.stream);
        if sandboxd_sys::socket::queued(socket).is_ok_and(|it| it.unsent > MAX_LEFT_BYTES) {
            let _ = SockRef::from(&socket).set_linger(Some(Duration::ZERO));
        }
    }
}

impl<T> Connection for PooledStream<T> {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.users.clone())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for PooledStream<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for PooledStream<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.unless_abandoned(context, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.unless_abandoned(context, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        self.unless_abandoned(context, flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let shut = Pin::new(&mut self.stream).poll_shutdown(context);
        self.unless_abandoned(context, shut)
    }
}
