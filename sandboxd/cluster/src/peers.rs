//! Links between nodes: HTTP/1.1 in TLS 1.3, on which both sides prove that they have the
//! cluster's key. That lies in the database, so whoever can read the database can be a node.

use std::io;
use std::pin::Pin;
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
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig, version};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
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

/// In an error's chain, this says that the node has seen nothing of the request.
#[derive(Debug, thiserror::Error)]
#[error("it can't be reached")]
pub struct NotSent;

#[derive(Clone)]
pub struct Peers {
    client: Client<Connector, Body>,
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
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(32)
            .build(Connector(Arc::new(tls).into()));
        Ok(Self { client, acceptor: Arc::new(server).into() })
    }

    pub fn tune(stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        socket2::SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
    }

    /// Sends a request to a node, with its path and headers unchanged.
    pub async fn send(&self, address: &str, mut request: Request<Body>) -> Result<Response<Body>> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            Uri::builder().scheme("http").authority(address).path_and_query(path).build()?;
        match sandboxd_net::exchange(&self.client, request).await {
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
            let (head, body) = self.send(address, request).await?.into_parts();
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
struct Connector(TlsConnector);

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Link>;
    type Error = anyhow::Error;
    type Future = BoxFuture<'static, Result<TokioIo<Link>>>;

    fn poll_ready(&mut self, _: &mut Task) -> Poll<Result<()>> {
        Ok(()).into()
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let tls = self.0.clone();
        let connect = async move {
            let tcp = TcpStream::connect(uri.authority().context("no address")?.as_str()).await?;
            Peers::tune(&tcp)?;
            Ok(TokioIo::new(Link(tls.connect(NAME.try_into()?, tcp).await?)))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).map(|connected| connected?).boxed()
    }
}

/// hyper's pool needs a trait that we can implement only for a type of our own.
struct Link(TlsStream<TcpStream>);

impl Connection for Link {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Task,
        to: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(task, to)
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Task,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Task) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Task) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(task)
    }
}
