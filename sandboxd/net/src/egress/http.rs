//! Passes HTTP between one connection of a guest and one to a server, and lets each request be
//! changed or refused on its way. It follows no redirect.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, client, header, server};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::mask::Mask;
use super::relay::Stream;

/// These bound what a connection holds when one side doesn't read.
const BUFFER_BYTES: usize = 128 << 10;
const WINDOW_BYTES: u32 = 1 << 20;
const STREAM_BUFFER_BYTES: usize = 16 << 10;
const MAX_STREAMS: u32 = 100;
const HEAD_TIMEOUT: Duration = Duration::from_secs(300);

/// A status, and the reason.
pub type Refusal = (StatusCode, String);
type Reply = Response<UnsyncBoxBody<Bytes, hyper::Error>>;

pub struct Route<F> {
    /// The only host that a request may name.
    pub host: String,
    pub is_http2: bool,
    /// Changes a request, and says what its reply must not show.
    pub prepare: F,
}

enum Server {
    Http1(tokio::sync::Mutex<client::conn::http1::SendRequest<Incoming>>),
    Http2(client::conn::http2::SendRequest<Incoming>),
    /// Each request is told why.
    Unreachable(String),
}

struct Shared<F> {
    route: Route<F>,
    server: Server,
    is_upgrading: AtomicBool,
    upgrades: Mutex<Option<(OnUpgrade, OnUpgrade, Mask)>>,
}

pub async fn relay<F>(
    guest: impl Stream,
    server: io::Result<impl Stream>,
    route: Route<F>,
) -> io::Result<()>
where
    F: Fn(&mut Parts) -> Result<Mask, Refusal> + Send + Sync + 'static,
{
    let greeted = async { greet(server?, route.is_http2).await.map_err(io::Error::other) }.await;
    let (server, connection) = greeted.unwrap_or_else(|error| {
        (
            Server::Unreachable(format!("{} can't be reached: {error}", route.host)),
            pending().boxed(),
        )
    });
    let (is_upgrading, upgrades) = Default::default();
    let shared = Arc::new(Shared { route, server, is_upgrading, upgrades });
    let for_service = shared.clone();
    let service = service_fn(move |request| {
        let shared = for_service.clone();
        async move { Ok::<_, Infallible>(shared.answer(request).await.unwrap_or_else(refuse)) }
    });
    // Once the server has closed, the guest gets the replies that are under way, and no more.
    macro_rules! serve {
        ($guest:expr) => {{
            let mut guest = pin!($guest);
            tokio::select! {
                served = &mut guest => served,
                () = connection => {
                    if !shared.is_upgrading.load(Ordering::SeqCst) {
                        guest.as_mut().graceful_shutdown();
                    }
                    guest.await
                }
            }
        }};
    }
    let guest = TokioIo::new(guest);
    let served = if shared.route.is_http2 {
        serve!(
            server::conn::http2::Builder::new(TokioExecutor::new())
                .auto_date_header(false)
                .max_concurrent_streams(MAX_STREAMS)
                .max_send_buf_size(STREAM_BUFFER_BYTES)
                .initial_connection_window_size(WINDOW_BYTES)
                .initial_stream_window_size(WINDOW_BYTES / 4)
                .serve_connection(guest, service)
        )
    } else {
        serve!(
            server::conn::http1::Builder::new()
                .auto_date_header(false)
                .preserve_header_case(true)
                .max_buf_size(BUFFER_BYTES)
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIMEOUT)
                .serve_connection(guest, service)
                .with_upgrades()
        )
    };
    served.map_err(io::Error::other)?;
    let upgrades = shared.upgrades.lock().take();
    match upgrades {
        Some((guest, server, mask)) => splice(guest, server, mask).await,
        None => Ok(()),
    }
}

/// Also returns the future that drives the connection.
async fn greet(
    server: impl Stream,
    is_http2: bool,
) -> hyper::Result<(Server, BoxFuture<'static, ()>)> {
    let server = TokioIo::new(server);
    if is_http2 {
        let (sender, connection) = client::conn::http2::Builder::new(TokioExecutor::new())
            .max_send_buf_size(STREAM_BUFFER_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES)
            .initial_stream_window_size(WINDOW_BYTES)
            .handshake(server)
            .await?;
        return Ok((Server::Http2(sender), connection.map(drop).boxed()));
    }
    let (sender, connection) = client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(BUFFER_BYTES)
        .handshake(server)
        .await?;
    Ok((Server::Http1(sender.into()), connection.with_upgrades().map(drop).boxed()))
}

impl<F: Fn(&mut Parts) -> Result<Mask, Refusal>> Shared<F> {
    async fn answer(&self, mut request: Request<Incoming>) -> Result<Reply, Refusal> {
        let wants_upgrade = request.headers().contains_key(header::UPGRADE);
        let guest = wants_upgrade.then(|| hyper::upgrade::on(&mut request));
        self.is_upgrading.store(wants_upgrade, Ordering::SeqCst);
        let (mut head, body) = request.into_parts();
        check(&head, &self.route.host)?;
        if let Server::Unreachable(why) = &self.server {
            return Err((StatusCode::BAD_GATEWAY, why.clone()));
        }
        let mask = (self.route.prepare)(&mut head)?;
        if mask.applies_to(StatusCode::OK) {
            // What is compressed can't be masked.
            head.headers
                .insert(header::ACCEPT_ENCODING, header::HeaderValue::from_static("identity"));
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
            head.headers.remove("grpc-accept-encoding");
            if !self.route.is_http2 {
                head.headers.remove(header::TE);
            }
        }
        let sent = self.send(Request::from_parts(head, body)).await;
        let failed = |error| format!("{} gave no answer: {error}", self.route.host);
        let mut reply = sent.map_err(|error| (StatusCode::BAD_GATEWAY, failed(error)))?;
        match guest.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS) {
            Some(guest) => {
                let mask =
                    if mask.applies_to(reply.status()) { mask.clone() } else { Mask::default() };
                *self.upgrades.lock() = Some((guest, hyper::upgrade::on(&mut reply), mask));
            }
            None => self.is_upgrading.store(false, Ordering::SeqCst),
        }
        if !mask.applies_to(reply.status()) {
            return Ok(reply.map(BodyExt::boxed_unsync));
        }
        mask.headers(reply.headers_mut());
        reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        Ok(reply.map(|body| match body.is_end_stream() {
            true => body.boxed_unsync(),
            false => StreamBody::new(mask.frames(BodyStream::new(body))).boxed_unsync(),
        }))
    }

    async fn send(&self, request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        match &self.server {
            Server::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Server::Http2(sender) => sender.clone().send_request(request).await,
            Server::Unreachable(_) => unreachable!("the request has been refused"),
        }
    }
}

/// Many servers serve several hosts, and choose by what the request names.
fn check(head: &Parts, host: &str) -> Result<(), Refusal> {
    // TRACE returns the request. After the others, requests could pass unseen.
    let is_h2c = |value: &header::HeaderValue| {
        memchr::memmem::find(&value.as_bytes().to_ascii_lowercase(), b"h2").is_some()
    };
    if [Method::TRACE, Method::CONNECT].contains(&head.method)
        || head.headers.get_all(header::UPGRADE).iter().any(is_h2c)
    {
        let message = "TRACE, CONNECT and upgrades to HTTP/2 are not passed on";
        return Err((StatusCode::METHOD_NOT_ALLOWED, message.into()));
    }
    let in_headers = head.headers.get_all(header::HOST).into_iter();
    let in_headers = in_headers.map(|value| Authority::try_from(value.as_bytes()).ok());
    let named: Vec<_> = in_headers.chain(head.uri.authority().cloned().map(Some)).collect();
    let is_host = |it: &Authority| {
        !it.as_str().contains('@') && it.host().trim_end_matches('.').eq_ignore_ascii_case(host)
    };
    if named.is_empty() || !named.iter().all(|it| it.as_ref().is_some_and(is_host)) {
        let message = format!("this connection is for {host}, and the request names another host");
        return Err((StatusCode::MISDIRECTED_REQUEST, message));
    }
    Ok(())
}

fn refuse((status, why): Refusal) -> Reply {
    let body = Full::from(format!("sandboxd: {why}\n")).map_err(|never| match never {});
    let reply = Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; charset=utf-8")
        .header(header::CONNECTION, "close");
    reply.body(body.boxed_unsync()).expect("its head is valid")
}

async fn splice(guest: OnUpgrade, server: OnUpgrade, mask: Mask) -> io::Result<()> {
    let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
    let (mut from_guest, mut to_guest) = tokio::io::split(TokioIo::new(guest));
    let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let outward = async {
        tokio::io::copy(&mut from_guest, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inward = async {
        let frames =
            ReaderStream::with_capacity(from_server, STREAM_BUFFER_BYTES).map_ok(Frame::data);
        let mut frames = pin!(mask.frames(frames));
        while let Some(frame) = frames.next().await {
            to_guest.write_all(&frame?.into_data().unwrap_or_default()).await?;
            to_guest.flush().await?;
        }
        to_guest.shutdown().await
    };
    tokio::try_join!(outward, inward).map(drop)
}
