//! Sends users' HTTP requests to a guest's ports, over connections that are kept for the next.

use std::error::Error as _;
use std::io::ErrorKind;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use guest_protocol::CONTROL_PORT;
use hyper::body::Incoming;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use crate::control::{Control, GuestBody};
use crate::link::{Link, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Below the five seconds after which Node and uvicorn hang up, so that no request races them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_IDLE_CONNECTIONS: usize = 8;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Unreachable {
    #[error("nothing listens on it")]
    PortClosed,
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug)]
pub struct Http(Client<Connector, GuestBody>);

impl Http {
    /// With `to_loopback`, servers that listen only on the guest's loopback are reached too.
    pub fn new(link: Link, to_loopback: bool) -> Self {
        let mut client = Client::builder(TokioExecutor::new());
        client
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            // As E2B's proxy writes them, which small servers rely on.
            .http1_title_case_headers(true)
            .http1_max_buf_size(BUFFER_BYTES);
        Self(client.build(Connector { link, to_loopback }))
    }

    pub async fn send(
        &self,
        port: u16,
        mut request: Request<GuestBody>,
    ) -> Result<Response<Incoming>, Unreachable> {
        // The one way from users to a guest, so this is where the control port is kept from them.
        if port == CONTROL_PORT {
            return Err(Unreachable::PortClosed);
        }
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder()
            .scheme("http")
            .authority(format!("localhost:{port}"))
            .path_and_query(path);
        *request.uri_mut() = uri.build().map_err(|error| Unreachable::Failed(error.to_string()))?;
        sandboxd_net::exchange(&self.0, request).await.map_err(|error| {
            match error.source().and_then(|cause| cause.downcast_ref()) {
                Some(unreachable) => Unreachable::clone(unreachable),
                None => Unreachable::Failed(format!("{:#}", anyhow::Error::new(error))),
            }
        })
    }
}

#[derive(Clone, Debug)]
struct Connector {
    link: Link,
    to_loopback: bool,
}

impl Connector {
    async fn connect(self, port: u16) -> anyhow::Result<Option<Stream>> {
        match self.link.connect(port).await {
            Ok(stream) => Ok(Some(stream)),
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error.into()),
            Err(_) if self.to_loopback => Control::connect(&self.link).await?.tunnel(port).await,
            Err(_) => Ok(None),
        }
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = Unreachable;
    type Future = BoxFuture<'static, Result<TokioIo<Stream>, Unreachable>>;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context,
    ) -> std::task::Poll<Result<(), Unreachable>> {
        Ok(()).into()
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connecting = self.clone().connect(uri.port_u16().unwrap_or(80));
        let connected =
            tokio::time::timeout(CONNECT_TIMEOUT, connecting).map(|result| match result {
                Ok(Ok(stream)) => stream.map(TokioIo::new).ok_or(Unreachable::PortClosed),
                Ok(Err(error)) => Err(Unreachable::Failed(format!("{error:#}"))),
                Err(_) => Err(Unreachable::Failed(format!(
                    "the guest did not answer in {CONNECT_TIMEOUT:?}"
                ))),
            });
        connected.boxed()
    }
}
