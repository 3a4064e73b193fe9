//! Accepts connections. Clients use one port for both HTTP and HTTPS. A cluster's node has a second
//! port, for the other nodes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use sandboxd_cluster::{Node, Peers};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tower::ServiceExt;

use crate::app::App;
use crate::cluster::{self, Owners, peer};
use crate::dispatch::answer_here;
use crate::error::ApiError;
use crate::headers::{FORWARDED_PROTO, HOPS_HEADER, TRIED_HEADER};
use crate::table::Routes;
use crate::{proxy, routes};

/// The protocol's name in TLS.
pub const HTTP2: &[u8] = b"h2";
/// What one connection, or one stream of HTTP/2, may buffer each way. It also bounds a request's
/// head.
const BUFFER_BYTES: u32 = 256 << 10;
/// Clients put all their calls on one connection, and each running command holds a stream.
const MAX_STREAMS: u32 = 1024;
/// How long a connection may wait for a request's head. Clients drop idle connections sooner, so
/// none sends a request just as we hang up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The first byte of TLS. No request of HTTP starts with it.
const TLS_HANDSHAKE: u8 = 0x16;

pub async fn serve(listener: TcpListener, app: Arc<App>) -> Infallible {
    let server = Server::new(app);
    accept(listener, |stream| serve_client(stream, server.clone())).await
}

pub async fn serve_peers(listener: TcpListener, app: Arc<App>, node: Arc<Node>) -> Infallible {
    let (server, peer_routes) = (Server::new(app.clone()), peer::router(app, node.clone()));
    let acceptor = &node.peers().acceptor;
    accept(listener, |stream| {
        serve_peer(stream, acceptor.clone(), server.clone(), peer_routes.clone())
    })
    .await
}

async fn accept<F>(listener: TcpListener, serve: impl Fn(TcpStream) -> F) -> Infallible
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    loop {
        match listener.accept().await {
            // A client learns of a failure when its connection closes.
            Ok((stream, _)) => drop(tokio::spawn(serve(stream))),
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve_client(stream: TcpStream, server: Arc<Server>) -> Result<()> {
    let (app, mut first) = (&server.app, [0]);
    timeout(IDLE_TIMEOUT, stream.peek(&mut first)).await??;
    let is_tls = first == [TLS_HANDSHAKE];
    let is_allowed =
        is_tls || app.allow_http || stream.peer_addr()?.ip().to_canonical().is_loopback();
    let (stream, is_http2) = if is_tls {
        let stream = Box::new(timeout(HANDSHAKE_TIMEOUT, Box::pin(app.tls.accept(stream))).await??);
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        (Either::Left(stream), is_http2)
    } else {
        (Either::Right(stream), false)
    };
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (server, request) = (server.clone(), normalize(request.map(Body::new), is_tls));
        async move {
            if is_allowed {
                return Ok::<_, Infallible>(server.answer(request).await);
            }
            let error = ApiError::new(
                StatusCode::FORBIDDEN,
                "this server takes only HTTPS (tls.allow_http)",
            );
            Ok(proxy::refuse(request, error).await.into_response())
        }
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_TIMEOUT)
            .max_concurrent_streams(MAX_STREAMS);
        // With room for every stream, a guest that doesn't read holds up no other.
        builder
            .initial_stream_window_size(BUFFER_BYTES)
            .initial_connection_window_size(BUFFER_BYTES * MAX_STREAMS);
        builder.max_header_list_size(BUFFER_BYTES).max_send_buf_size(BUFFER_BYTES as usize);
        return Ok(Box::pin(builder.serve_connection(TokioIo::new(stream), service)).await?);
    }
    Ok(http1().serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
}

async fn serve_peer(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    server: Arc<Server>,
    peer_routes: Router,
) -> Result<()> {
    Peers::tune(&stream)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, Box::pin(acceptor.accept(stream))).await??;
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (server, peer_routes, request) =
            (server.clone(), peer_routes.clone(), request.map(Body::new));
        async move {
            match request.headers().contains_key(HOPS_HEADER) {
                true => Ok(server.answer(request).await),
                false => peer_routes.oneshot(request).await,
            }
        }
    });
    Ok(http1().serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
}

fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_BYTES as usize);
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
    owners: Owners,
}

impl Server {
    fn new(app: Arc<App>) -> Arc<Self> {
        Arc::new(Self {
            routes: routes::table().build(app.clone()),
            app,
            owners: Owners::default(),
        })
    }

    async fn answer(&self, request: Request) -> Response {
        let Self { app, routes, owners } = self;
        match &app.node {
            Some(node) => Box::pin(cluster::route(app, node, routes, owners, request)).await,
            None => answer_here(app, routes.router.clone(), request).await,
        }
    }
}
