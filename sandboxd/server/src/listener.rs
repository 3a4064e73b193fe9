//! Accepts connections. Clients use one port for both HTTP and HTTPS. A cluster's node has a second
//! port, for the other nodes.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use sandboxd_cluster::{Node, Peers};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use crate::app::App;
use crate::body::drain;
use crate::cluster::{self, Owners, peer};
use sandboxd_events::with_asker;
use tracing::Instrument;

use crate::dispatch::answer_here;
use crate::error::ApiError;
use crate::extract::IsLocal;
use crate::gate::{Admitted, Gate};
use crate::headers::{FORWARDED_PROTO, HOPS_HEADER, TRIED_HEADER};
use crate::limits::{Account, Socket, Ticket, UnreadFrames, meter_reply};
use crate::proxy::Destination;
use crate::routes;
use crate::table::Routes;
use crate::trace;

/// The protocol's name in TLS.
pub const HTTP2: &[u8] = b"h2";
/// What one connection may buffer each way.
const BUFFER_BYTES: usize = 256 << 10;
const MAX_HEAD_BYTES: u32 = 64 << 10;
/// Clients put all their calls on one connection, and each running command holds a stream.
const MAX_STREAMS: u32 = 1024;
/// What a client may send on one stream of HTTP/2 before we read any of it.
const STREAM_WINDOW: u32 = 256 << 10;
/// This many uploads to guests that don't read can stall before they hold up the other streams.
const STALLED_UPLOADS: u32 = 256;
/// What a connection takes for each protocol, before any data waits in it.
const HTTP1_BYTES: usize = 12 << 10;
const TLS_BYTES: usize = 16 << 10;
const HTTP2_BYTES: usize = 40 << 10;
/// How long a connection may wait for a request. Clients drop idle connections sooner, so none
/// sends a request just as we hang up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
/// A refusal is this late, which slows a client that asks again at once.
const REFUSAL_DELAY: Duration = Duration::from_millis(250);
const PROXY_HEADERS: [&str; 3] = ["forwarded", "x-forwarded-for", "x-real-ip"];
/// The first byte of TLS. No request of HTTP starts with it.
const TLS_HANDSHAKE: u8 = 0x16;

pub async fn serve(listener: TcpListener, app: Arc<App>) -> Infallible {
    let server = Server::new(app.clone());
    accept(listener, &app, |socket, is_local| serve_client(socket, is_local, server.clone())).await
}

pub async fn serve_peers(listener: TcpListener, app: Arc<App>, node: Arc<Node>) -> Infallible {
    let server = Server::new(app.clone());
    let (acceptor, peer_routes) = (&node.peers().acceptor, peer::router(app.clone(), node.clone()));
    // Accepted sockets inherit this.
    if let Err(error) = Peers::tune(&listener) {
        tracing::warn!("setting up keepalive for other nodes: {error}");
    }
    accept(listener, &app, |socket, _| {
        serve_peer(socket, acceptor.clone(), server.clone(), peer_routes.clone())
    })
    .await
}

/// `serve` is also told whether a connection comes from this machine.
async fn accept<F>(
    listener: TcpListener,
    app: &App,
    serve: impl Fn(Socket, bool) -> F,
) -> Infallible
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    loop {
        let accepted = listener.accept().await.and_then(|(stream, address)| {
            let is_local = address.ip().to_canonical().is_loopback()
                || address.ip() == stream.local_addr()?.ip();
            Ok((Socket::new(stream, address.ip(), &app.limiter.connections)?, is_local))
        });
        match accepted {
            Ok((socket, is_local)) => {
                let connection = socket.connection().clone();
                let serving = Box::pin(serve(socket, is_local));
                tokio::spawn(async move {
                    tokio::select! {
                        // A client learns of a failure when its connection closes.
                        _ = serving => {}
                        () = connection.closed() => {}
                    }
                });
            }
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn handshake(
    app: &App,
    acceptor: &TlsAcceptor,
    mut socket: Socket,
) -> Result<Box<TlsStream<Socket>>> {
    let account = Account::Handshakes(socket.connection().address);
    ensure!(app.limiter.accounts.take(&account).is_ok(), "too many handshakes");
    socket.add_protocol(TLS_BYTES);
    let time_limit = app.limiter.connections.capacity.head_timeout;
    let stream = timeout(time_limit, Box::pin(acceptor.accept(socket))).await;
    Ok(Box::new(stream.inspect_err(|_| app.metrics.closed("head_seconds"))??))
}

async fn serve_client(mut socket: Socket, is_local: bool, server: Arc<Server>) -> Result<()> {
    let (app, connection) = (&server.app, socket.connection().clone());
    let is_tls = timeout(IDLE_TIMEOUT, socket.peek()).await?? == TLS_HANDSHAKE;
    let is_allowed = is_tls || app.allow_http || is_local;
    let prepare = |socket: &mut Socket, is_http2| match is_http2 {
        true => socket.add_protocol(HTTP2_BYTES),
        false => {
            socket.add_protocol(HTTP1_BYTES);
            socket.expect_http1();
        }
    };
    let (stream, is_http2) = if is_tls {
        let mut stream = handshake(app, &app.tls, socket).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        prepare(stream.get_mut().0, is_http2);
        (Either::Left(stream), is_http2)
    } else {
        prepare(&mut socket, false);
        (Either::Right(socket), false)
    };
    let frames = is_http2.then(|| UnreadFrames::of(&connection));
    let frame_counter = frames.as_ref().map(UnreadFrames::counter);
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (server, request) = (server.clone(), normalize(request.map(Body::new), is_tls));
        let (mut parts, body) = request.into_parts();
        if let Some(frames) = &frames {
            parts.extensions.insert(frames.clone());
        }
        let ticket = Ticket::issue(connection.clone(), &mut parts);
        async move {
            // Load balancers often check over plain HTTP, whatever they pass on.
            let is_health_check = || {
                parts.uri.path() == "/health"
                    && matches!(Destination::of(&server.app, &parts), Ok(Destination::Api))
            };
            let response = if is_allowed || is_health_check() {
                // A proxy on this machine says that it has passed a request on.
                let is_passed_on = PROXY_HEADERS.iter().any(|it| parts.headers.contains_key(*it));
                parts.extensions.insert(IsLocal(is_local && !is_passed_on));
                Box::pin(server.answer(parts, body)).await
            } else {
                drain(body).await;
                let message = "from other machines, this server takes only HTTPS (tls.allow_http)";
                ApiError::new(StatusCode::FORBIDDEN, message).into_response()
            };
            Ok::<_, Infallible>(response.map(|body| meter_reply(body, ticket)))
        }
    });
    if let Some(frame_counter) = frame_counter {
        let stream = InspectReader::new(stream, frame_counter);
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_TIMEOUT)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * STALLED_UPLOADS)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_send_buf_size(BUFFER_BYTES);
        return Ok(Box::pin(builder.serve_connection(TokioIo::new(stream), service)).await?);
    }
    let mut builder = http1();
    builder.max_header_size(MAX_HEAD_BYTES as usize);
    Ok(Box::pin(builder.serve_connection(TokioIo::new(stream), service).with_upgrades()).await?)
}

async fn serve_peer(
    socket: Socket,
    acceptor: TlsAcceptor,
    server: Arc<Server>,
    peer_routes: Router,
) -> Result<()> {
    let connection = socket.connection().clone();
    let stream = handshake(&server.app, &acceptor, socket).await?;
    connection.set_owner(Account::Nodes);
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (server, peer_routes, connection) =
            (server.clone(), peer_routes.clone(), connection.clone());
        let (mut parts, body) = request.map(Body::new).into_parts();
        async move {
            if !parts.headers.contains_key(HOPS_HEADER) {
                connection.set_owner(Account::Nodes);
                return peer_routes.oneshot(Request::from_parts(parts, body)).await;
            }
            let ticket = Ticket::issue(connection, &mut parts);
            Ok(Box::pin(server.answer(parts, body)).await.map(|body| meter_reply(body, ticket)))
        }
    });
    Ok(Box::pin(http1().serve_connection(TokioIo::new(stream), service).with_upgrades()).await?)
}

fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    builder
}

/// Gives a request the headers that it would have in HTTP/1.1, behind a proxy that ends TLS.
fn normalize(request: Request, is_tls: bool) -> Request {
    let (mut parts, body) = request.into_parts();
    for name in [HOPS_HEADER, TRIED_HEADER] {
        parts.headers.remove(name);
    }
    if is_tls {
        parts.headers.insert(FORWARDED_PROTO, HeaderValue::from_static("https"));
    }
    if parts.version == Version::HTTP_2 {
        if let Some(Ok(host)) = parts.uri.authority().map(|authority| authority.as_str().try_into())
        {
            parts.headers.insert(header::HOST, host);
        }
        let crumbs: Vec<_> =
            parts.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let (2.., Ok(cookies)) = (crumbs.len(), crumbs.join(&b"; "[..]).try_into()) {
            parts.headers.insert(header::COOKIE, cookies);
        }
    }
    Request::from_parts(parts, body)
}

/// What all connections share.
struct Server {
    app: Arc<App>,
    routes: Routes,
    gate: Gate,
    owners: Owners,
}

impl Server {
    fn new(app: Arc<App>) -> Arc<Self> {
        let (routes, gate) = (routes::table().build(app.clone()), Gate::default());
        Arc::new(Self { app, routes, gate, owners: Owners::default() })
    }

    async fn answer(&self, parts: Parts, mut body: Body) -> Response {
        let Self { app, routes, gate, owners } = self;
        let Admitted { target, turn } = match gate.admit(app, routes, &parts, &mut body).await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                tokio::join!(drain(body), tokio::time::sleep(REFUSAL_DELAY));
                return refusal.into_response();
            }
        };
        let span = trace::span_of(routes, &parts, &target);
        let request = Request::from_parts(parts, body);
        let answer = async {
            match &app.node {
                Some(node) => {
                    Box::pin(cluster::route(app, node, routes, owners, target, request)).await
                }
                None => answer_here(app, routes.router.clone(), target, request).await,
            }
        };
        let answer = pin!(with_asker(None, answer).instrument(span.clone()));
        let response = match turn {
            Some(turn) => turn.spend_on(app, answer).await,
            None => answer.await,
        };
        trace::finish(span, response)
    }
}
