//! The two kinds of proxy: the operator's HTTP proxy, and a sandbox's own SOCKS5 proxy.

use std::io;

use data_encoding::BASE64;
use hyper::http::uri::Authority;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_socks::tcp::Socks5Stream;
use url::Url;

use super::credentials::parse_roots;

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_LOGIN_BYTES: usize = 255;
const MAX_CERTIFICATE_BYTES: usize = 8192;

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HttpProxy(pub Url);

impl std::fmt::Debug for HttpProxy {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("HttpProxy").field(&self.address()).finish()
    }
}

impl TryFrom<String> for HttpProxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| url.scheme() == "http");
        url.map(Self).ok_or("it must be like http://user:password@proxy.example.com:3128")
    }
}

impl From<HttpProxy> for String {
    fn from(proxy: HttpProxy) -> Self {
        proxy.0.into()
    }
}

impl HttpProxy {
    pub(super) fn address(&self) -> (&str, u16) {
        (self.0.host_str().unwrap_or_default(), self.0.port().unwrap_or(80))
    }

    /// The value of the header `Proxy-Authorization`.
    pub(super) fn authorization(&self) -> Option<String> {
        let login = format!("{}:{}", self.0.username(), self.0.password().unwrap_or_default());
        let encoded = BASE64.encode(&percent_decode_str(&login).collect::<Vec<_>>());
        (login != ":").then(|| format!("Basic {encoded}"))
    }

    pub(super) async fn tunnel(
        &self,
        proxy: &mut TcpStream,
        host: &str,
        port: u16,
    ) -> io::Result<()> {
        let login = self.authorization().map(|it| format!("Proxy-Authorization: {it}\r\n"));
        let (target, login) = (format!("{host}:{port}"), login.unwrap_or_default());
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
        proxy.write_all(request.as_bytes()).await?;
        // What follows the head is the server's, so no more than that is read.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
            head.push(proxy.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut reply = httparse::Response::new(&mut headers);
        match (reply.parse(&head), reply.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(()),
            (_, code) => {
                let code = code.unwrap_or_default();
                Err(io::Error::other(format!("the operator's proxy has answered {code}")))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocksProxy {
    pub host: String,
    pub port: u16,
    login: Option<(String, String)>,
    pub tls: Option<SocksTls>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocksTls {
    /// The default is the proxy's host.
    pub name: Option<String>,
    /// In PEM. The default is those that the host trusts.
    pub roots: Option<String>,
}

impl SocksProxy {
    pub fn parse(
        address: &str,
        username: Option<&str>,
        password: Option<&str>,
        tls: Option<SocksTls>,
    ) -> Result<Self, String> {
        let parsed = address.trim().parse::<Authority>().ok().filter(|_| !address.contains('@'));
        let host = parsed.as_ref().and_then(|it| {
            let ip = it.host().parse::<std::net::Ipv4Addr>().ok().map(|ip| ip.to_string());
            ip.or_else(|| super::rules::host_name(it.host()))
        });
        let (host, port) = host
            .zip(parsed.and_then(|it| it.port_u16()))
            .ok_or("egressProxy.address must be like proxy.example.com:1080")?;
        let [username, password] = [username, password].map(|it| it.filter(|it| !it.is_empty()));
        if username.is_some() != password.is_some()
            || username.iter().chain(&password).any(|it| it.len() > MAX_LOGIN_BYTES)
        {
            return Err(format!(
                "egressProxy's username and password go together, and each has at most \
                 {MAX_LOGIN_BYTES} bytes"
            ));
        }
        if let Some(SocksTls { name, roots }) = &tls {
            if name
                .as_deref()
                .is_some_and(|it| rustls::pki_types::ServerName::try_from(it).is_err())
            {
                return Err("egressProxy.tls.serverName is no host's name".into());
            }
            if roots
                .as_ref()
                .is_some_and(|it| it.len() > MAX_CERTIFICATE_BYTES || parse_roots(it).is_empty())
            {
                return Err(format!(
                    "egressProxy.tls.caCert must be certificates in PEM, of at most \
                     {MAX_CERTIFICATE_BYTES} bytes"
                ));
            }
        }
        let login = username.zip(password).map(|(user, password)| (user.into(), password.into()));
        Ok(Self { host, port, login, tls })
    }

    pub(super) async fn tunnel<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        proxy: S,
        host: &str,
        port: u16,
    ) -> io::Result<S> {
        let opened = match &self.login {
            Some((user, password)) => {
                Socks5Stream::connect_with_password_and_socket(proxy, (host, port), user, password)
                    .await
            }
            None => Socks5Stream::connect_with_socket(proxy, (host, port)).await,
        };
        let failed = |error| io::Error::other(format!("the sandbox's egressProxy: {error}"));
        opened.map(Socks5Stream::into_inner).map_err(failed)
    }
}
