//! The one port, for HTTP and HTTPS: each request goes to a sandbox or to the API. A
//! cluster's node has a second port, for the other nodes.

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
use sandboxd_cluster::Peers;
use sandboxd_engine::Engine;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tower::ServiceExt;

use crate::api::ApiError;
use crate::cluster::{self, HOPS_HEADER, NODE_HEADER, Owners, TRIED_HEADER};
use crate::drain::{SharedBody, drain};
use crate::{api, proxy, tls};

pub const FORWARDED_PROTO: &str = "x-forwarded-proto";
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

/// What every handler has.
pub struct App {
    pub engine: Arc<Engine>,
    pub domain: String,
    pub tls: TlsAcceptor,
    pub allow_http: bool,
    /// For upload URLs. Outside a cluster, a restart ends them.
    pub signing_key: [u8; 32],
    pub owners: Owners,
}

pub async fn serve(listener: TcpListener, app: Arc<App>) -> Infallible {
    let api = api::router(app.clone());
    accept(listener, |stream| converse(stream, app.clone(), api.clone())).await
}

pub async fn serve_peers(listener: TcpListener, app: Arc<App>) -> Infallible {
    let (api, calls) = (api::router(app.clone()), cluster::peer_router(app.clone()));
    accept(listener, |stream| converse_with_peer(stream, app.clone(), api.clone(), calls.clone()))
        .await
}

async fn accept<F>(listener: TcpListener, converse: impl Fn(TcpStream) -> F) -> Infallible
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    loop {
        match listener.accept().await {
            // A client learns of a failure when its connection closes.
            Ok((stream, _)) => drop(tokio::spawn(converse(stream))),
            Err(error) => {
                tracing::warn!("accepting a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(stream: TcpStream, app: Arc<App>, api: Router) -> Result<()> {
    let mut first = [0];
    timeout(IDLE_TIMEOUT, stream.peek(&mut first)).await??;
    let is_tls = first == [TLS_HANDSHAKE];
    let is_allowed =
        is_tls || app.allow_http || stream.peer_addr()?.ip().to_canonical().is_loopback();
    let (stream, is_http2) = if is_tls {
        let stream = Box::new(timeout(HANDSHAKE_TIMEOUT, Box::pin(app.tls.accept(stream))).await??);
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
        (Either::Left(stream), is_http2)
    } else {
        (Either::Right(stream), false)
    };
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (app, api, request) =
            (app.clone(), api.clone(), normalize(request.map(Body::new), is_tls));
        async move {
            if is_allowed {
                return Ok::<_, Infallible>(dispatch(&app, api, request).await);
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

async fn converse_with_peer(
    stream: TcpStream,
    app: Arc<App>,
    api: Router,
    calls: Router,
) -> Result<()> {
    Peers::tune(&stream)?;
    let acceptor = app.engine.node.as_ref().expect("only a node has peers").peers.acceptor.clone();
    let stream = timeout(HANDSHAKE_TIMEOUT, Box::pin(acceptor.accept(stream))).await??;
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let (app, api, calls, request) =
            (app.clone(), api.clone(), calls.clone(), request.map(Body::new));
        async move {
            match request.headers().contains_key(HOPS_HEADER) {
                true => Ok(dispatch(&app, api, request).await),
                false => calls.oneshot(request).await,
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

async fn dispatch(app: &App, api: Router, request: Request) -> Response {
    match &app.engine.node {
        Some(node) => Box::pin(cluster::route(app, node, api, request)).await,
        None => answer_here(app, api, request).await,
    }
}

pub async fn answer_here(app: &App, api: Router, request: Request) -> Response {
    match proxy::Target::of(app, &request) {
        Ok(None) if app.engine.node.is_none() && request.headers().contains_key(NODE_HEADER) => {
            let error = ApiError::bad_request("Sandboxd-Node names a node, and this is no cluster");
            proxy::refuse(request, error).await.into_response()
        }
        Ok(None) => {
            let (parts, body) = request.into_parts();
            let rest = SharedBody::new(body);
            let body = Body::new(rest.clone());
            let Ok(response) = api.oneshot(Request::from_parts(parts, body)).await;
            drain(Body::new(rest)).await;
            response
        }
        Ok(Some(target)) => proxy::forward(app, target, request).await,
        Err(error) => proxy::refuse(request, error).await.into_response(),
    }
}
