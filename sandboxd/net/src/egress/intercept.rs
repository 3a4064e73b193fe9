//! Opens a guest's TLS to a host that has a rule, and adds the rule's headers to each request.
//!
//! The guest is shown a certificate from its team's authority. The server must show one that this
//! host trusts, or it is sent nothing.

use std::io;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::http::request::Parts;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::Acceptor;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use super::dial::{Destination, dial};
use super::http::{self, Refusal, Route};
use super::mask::Mask;
use super::relay::Stream;
use super::report::Activity;
use super::sandbox::SandboxState;

const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";
/// How much of a path is reported.
const MAX_PATH_BYTES: usize = 256;

pub async fn serve(
    sandbox: &Arc<SandboxState>,
    guest: impl Stream,
    name: &str,
    destination: &Destination,
) -> io::Result<()> {
    let credentials = sandbox.shared.credentials()?;
    let hello = LazyConfigAcceptor::new(Acceptor::default(), guest).await?;
    let wants_http2 = hello.client_hello().alpn().is_some_and(|mut all| all.any(|it| it == HTTP2));
    let protocols = if wants_http2 { &[HTTP2, HTTP1][..] } else { &[HTTP1] };
    let server = async {
        let plain = dial(sandbox, destination).await?.into_stream(sandbox)?;
        super::dial::in_time(connect(plain, name, credentials.roots.clone(), protocols)).await
    };
    let server = server.await;
    let is_http2 = server.as_ref().is_ok_and(|it| it.get_ref().1.alpn_protocol() == Some(HTTP2));

    let certificate = credentials.authority.certificate_for(name).map_err(io::Error::other)?;
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate)));
    config.alpn_protocols = vec![if is_http2 { HTTP2 } else { HTTP1 }.into()];
    config.send_tls13_tickets = 0;
    let guest = super::dial::in_time(hello.into_stream(config.into())).await?;

    let (sandbox, host, port) = (sandbox.clone(), name.to_owned(), destination.port);
    let prepare = move |head: &mut Parts| inject(&sandbox, &host, port, head);
    http::relay(guest, server, Route { host: name.into(), is_http2, prepare }).await
}

/// The rules and the secrets are looked up for each request, so a change needs no new connection.
fn inject(
    sandbox: &SandboxState,
    host: &str,
    port: u16,
    head: &mut Parts,
) -> Result<Mask, Refusal> {
    let failed = |why| (StatusCode::BAD_GATEWAY, why);
    let credentials = sandbox.shared.credentials().map_err(|error| failed(error.to_string()))?;
    let injection = &sandbox.rules.borrow().injection;
    let injected =
        injection.apply((host, port), &credentials.secrets, &mut head.headers).map_err(failed)?;
    let path = head.uri.path();
    sandbox.reporter.note(Activity::Request {
        method: head.method.as_str().chars().take(16).collect(),
        host: host.into(),
        port,
        path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].into(),
        secrets: injected.names.into_iter().collect(),
    });
    Ok(Mask::new(injected.hidden))
}

pub async fn connect<S: Stream>(
    stream: S,
    name: &str,
    roots: Arc<RootCertStore>,
    protocols: &[&[u8]],
) -> io::Result<TlsStream<S>> {
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|it| it.to_vec()).collect();
    let name = name.to_owned().try_into().map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}
