//! Sends users' HTTP requests to a guest's ports, over connections that are kept for the next.

use std::error::Error as _;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use guest_protocol::{CONTROL_PORT, ENVD_PORT};
use hyper::body::Body;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use sandboxd_net::{PooledStream, ReplyBody, exchange};
use sandboxd_store::Network;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::control::{Control, GuestBody};
use crate::link::{Link, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// A user's server may close an idle connection just as a request is sent on it. A request that
/// can't be sent again therefore takes only a connection that has been idle for less than this.
const BRIEF_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_IDLE_CONNECTIONS: usize = 8;
const MAX_POOLED_PORTS: usize = 16;
/// What a connection may buffer each way. It also bounds a reply's head.
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("nothing listens on it")]
    PortClosed,
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug)]
pub struct Http {
    connector: Connector,
    client: Client<Connector, GuestBody>,
    brief_client: Client<Connector, GuestBody>,
    /// The ports to which the clients keep connections.
    pooled_ports: Mutex<Vec<u16>>,
}

impl Http {
    pub fn new(link: Link, network: &Network) -> Self {
        let (to_loopback, https_ports) =
            (!network.hide_localhost_ports, network.https_ports[..].into());
        let connector = Connector { link, to_loopback, https_ports };
        let [client, brief_client] =
            [IDLE_TIMEOUT, BRIEF_IDLE_TIMEOUT].map(|idle| connector.client(Some(idle)));
        Self { connector, client, brief_client, pooled_ports: vec![ENVD_PORT].into() }
    }

    pub async fn send(
        &self,
        port: u16,
        mut request: Request<GuestBody>,
    ) -> Result<Response<ReplyBody>, Unreachable> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder()
            .scheme("http")
            .authority(format!("localhost:{port}"))
            .path_and_query(path);
        *request.uri_mut() = uri.build().map_err(|error| Unreachable::Failed(error.to_string()))?;
        let is_pooled = {
            let ports = self.pooled_ports.lock();
            ports.contains(&port) || ports.len() < MAX_POOLED_PORTS
        };
        // The agent closes no idle connection.
        let again =
            (is_pooled && port != ENVD_PORT).then(|| copy_if_repeatable(&request)).flatten();
        let unpooled = (!is_pooled).then(|| self.connector.client(None));
        let client = match again.is_some() || port == ENVD_PORT {
            true => &self.client,
            false => &self.brief_client,
        };
        let mut reply = exchange(unpooled.as_ref().unwrap_or(client), request).await;
        if let Some(again) = again.filter(|_| reply.as_ref().is_err_and(|it| !it.is_connect())) {
            // If the server has gone for good, the first failure says more.
            reply = exchange(&self.connector.client(None), again).await.or(reply);
        }
        let mut ports = self.pooled_ports.lock();
        if reply.is_ok() && is_pooled && !ports.contains(&port) {
            ports.push(port);
        }
        reply.map_err(|error| match error.source().and_then(|cause| cause.downcast_ref()) {
            Some(unreachable) => Unreachable::clone(unreachable),
            None => Unreachable::Failed(format!("{:#}", anyhow::Error::new(error))),
        })
    }
}

/// A request that HTTP lets a proxy send twice, and whose body need not be kept for that.
fn copy_if_repeatable(request: &Request<GuestBody>) -> Option<Request<GuestBody>> {
    (request.method().is_safe() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::new(GuestBody::default());
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        copy.headers_mut().clone_from(request.headers());
        copy
    })
}

#[derive(Clone, Debug)]
struct Connector {
    link: Link,
    to_loopback: bool,
    https_ports: Arc<[u16]>,
}

impl Connector {
    /// With no timeout, it keeps no connection.
    fn client(&self, idle_timeout: Option<Duration>) -> Client<Self, GuestBody> {
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(idle_timeout)
            .pool_max_idle_per_host(idle_timeout.map_or(0, |_| MAX_IDLE_CONNECTIONS))
            // As E2B's proxy writes them, which small servers rely on.
            .http1_title_case_headers(true)
            .http1_max_buf_size(BUFFER_BYTES)
            .build(self.clone())
    }
}

/// Connects to a port for a user, and also returns what has been read from it already. With
/// `to_loopback`, a server that listens only on the guest's loopback is reached too.
pub async fn dial(
    link: &Link,
    port: u16,
    to_loopback: bool,
) -> Result<(Bytes, Stream), Unreachable> {
    // The one way from users to a guest, so this is where the control port is kept from them.
    if port == CONTROL_PORT {
        return Err(Unreachable::PortClosed);
    }
    let connect = async {
        match link.connect(port).await {
            Ok(stream) => Ok(Some((Bytes::new(), stream))),
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error.into()),
            Err(_) if to_loopback => Control::connect(link).await?.tunnel(port).await,
            Err(_) => Ok(None),
        }
    };
    let late = || Unreachable::Failed(format!("the guest did not answer in {CONNECT_TIMEOUT:?}"));
    let connected = link.timeout(CONNECT_TIMEOUT, connect).await.ok_or_else(late)?;
    connected
        .map_err(|error| Unreachable::Failed(format!("{error:#}")))?
        .ok_or(Unreachable::PortClosed)
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<PooledStream<Either<Stream, Box<TlsStream<Stream>>>>>;
    type Error = Unreachable;
    type Future = BoxFuture<'static, Result<Self::Response, Unreachable>>;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context,
    ) -> std::task::Poll<Result<(), Unreachable>> {
        Ok(()).into()
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { link, to_loopback, https_ports } = self.clone();
        let connected = async move {
            // An HTTP server never speaks first.
            let port = uri.port_u16().unwrap_or(80);
            let (_, plain) = dial(&link, port, to_loopback).await?;
            let stream = match https_ports.contains(&port) {
                true => {
                    let secured = link.timeout(CONNECT_TIMEOUT, crate::tls::connect(plain)).await;
                    let secured = secured.unwrap_or_else(|| Err(ErrorKind::TimedOut.into()));
                    let failed = |error| {
                        Unreachable::Failed(format!(
                            "it is among httpsPorts, and TLS failed: {error}"
                        ))
                    };
                    Either::Right(Box::new(secured.map_err(failed)?))
                }
                false => Either::Left(plain),
            };
            Ok(TokioIo::new(PooledStream::new(
                stream,
                |stream: &Either<Stream, Box<TlsStream<Stream>>>| match stream {
                    Either::Left(plain) => plain.as_fd(),
                    Either::Right(secured) => Box::as_ref(secured).get_ref().0.as_fd(),
                },
            )))
        };
        connected.boxed()
    }
}
