//! Links between nodes: HTTP/1.1 in TLS 1.3, on which both sides prove that they have the
//! cluster's key. That lies in the database, so whoever can read the database can be a node.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context as Task, Poll};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig, version};
use sandboxd_net::PooledStream;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

const NAME: &str = "node.sandboxd.invalid";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A stream to a node that has gone silent breaks after some 20 s.
const KEEPALIVE: socket2::TcpKeepalive = socket2::TcpKeepalive::new()
    .with_time(Duration::from_secs(8))
    .with_interval(Duration::from_secs(3))
    .with_retries(4);
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Each buffer on the way of a relayed stream fills up if its client stops reading.
const RELAY_BUFFER_BYTES: usize = 256 << 10;

/// In an error's chain, this says that the node has seen nothing of the request.
#[derive(Debug, thiserror::Error)]
#[error("it can't be reached")]
pub struct NotSent;

#[derive(Clone)]
pub struct Peers {
    client: Client<Connector, Body>,
    /// For clients' requests.
    relay: Client<Connector, Body>,
    pub acceptor: TlsAcceptor,
}

/// A certificate and its key, in PEM.
pub(crate) fn new_credentials() -> Result<String> {
    let made = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    Ok(made.cert.pem() + &made.signing_key.serialize_pem())
}

impl Peers {
    pub(crate) fn new(credentials: &str) -> Result<Self> {
        let certificate = CertificateDer::from_pem_slice(credentials.as_bytes())?;
        let key = PrivateKeyDer::from_pem_slice(credentials.as_bytes())?;
        let (mut roots, provider) = (RootCertStore::empty(), Arc::new(default_provider()));
        roots.add(certificate.clone())?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone())
                .build()?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let tls = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        let tls = TlsConnector::from(Arc::new(tls));
        let mut builder = Client::builder(TokioExecutor::new());
        builder
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(32);
        let client = builder.build(Connector { tls: tls.clone(), buffer_bytes: None });
        let relay = builder
            .http1_max_buf_size(RELAY_BUFFER_BYTES)
            .build(Connector { tls, buffer_bytes: Some(RELAY_BUFFER_BYTES) });
        Ok(Self { client, relay, acceptor: Arc::new(server).into() })
    }

    pub fn tune(socket: &impl AsFd) -> io::Result<()> {
        let socket = socket2::SockRef::from(socket);
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)
    }

    /// Passes a client's request on to a node, with its path and headers unchanged.
    pub async fn send(&self, address: &str, request: Request<Body>) -> Result<Response<Body>> {
        Self::exchange(&self.relay, address, request).await
    }

    async fn exchange(
        client: &Client<Connector, Body>,
        address: &str,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            Uri::builder().scheme("http").authority(address).path_and_query(path).build()?;
        match sandboxd_net::exchange(client, request).await {
            Ok(response) => Ok(response.map(Body::new)),
            Err(error) if error.is_connect() => Err(anyhow!(error).context(NotSent)),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends a request, and returns the body of the answer. It fails unless the status is a
    /// success.
    pub async fn ask(
        &self,
        address: &str,
        request: Request<Body>,
        time_limit: Duration,
    ) -> Result<Bytes> {
        let exchange = async {
            let (head, body) = Self::exchange(&self.client, address, request).await?.into_parts();
            let body = axum::body::to_bytes(body, MAX_ANSWER_BYTES).await?;
            ensure!(head.status.is_success(), "{}: {}", head.status, body.escape_ascii());
            Ok(body)
        };
        let answer = tokio::time::timeout(time_limit, exchange).await;
        answer.with_context(|| format!("it gave no answer in {time_limit:?}"))?
    }
}

impl std::fmt::Debug for Peers {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Peers")
    }
}

#[derive(Clone)]
struct Connector {
    tls: TlsConnector,
    /// If none, the kernel enlarges the socket's buffers as it sees fit.
    buffer_bytes: Option<usize>,
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<PooledStream<TlsStream<TcpStream>>>;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Task) -> Poll<Result<()>> {
        Ok(()).into()
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { tls, buffer_bytes } = self.clone();
        let connect = async move {
            let tcp = TcpStream::connect(uri.authority().context("no address")?.as_str()).await?;
            Peers::tune(&tcp)?;
            if let Some(bytes) = buffer_bytes {
                let socket = socket2::SockRef::from(&tcp);
                socket.set_recv_buffer_size(bytes)?;
                socket.set_send_buffer_size(bytes)?;
            }
            let stream = tls.connect(NAME.try_into()?, tcp).await?;
            Ok(TokioIo::new(PooledStream::new(stream, |it| it.get_ref().0.as_fd())))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).map(|connected| connected?).boxed()
    }
}
