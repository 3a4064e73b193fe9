//! The service's access to a sandbox, through sockets that the daemon opens on request.

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::body::{Body, Bytes};
use guest_protocol::TOKEN_HEADER;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sandboxd_net::channel::Channel;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use crate::{Dial, Identity, wire};

/// The timeout for one file, whatever its size.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ANSWER_BYTES: usize = 64 << 10;
const CHUNK_BYTES: usize = 256 << 10;
const MAX_FILE_URLS: usize = 2;

pub struct Sandbox {
    pub channel: Channel,
    /// Each `file:` request holds its whole file in memory.
    pub file_urls: Semaphore,
    /// The size of the downloads that are being copied into the sandbox.
    pub arriving: AtomicU64,
    /// What follows the port in the host of a preview URL.
    pub preview_suffix: String,
    identity: Identity,
    left: CancellationToken,
}

/// Who a file is read or written as.
#[derive(Clone, Copy)]
pub enum User {
    Default,
    Root,
}

impl Sandbox {
    pub fn new(identity: Identity, domain: &str, channel: Channel) -> Self {
        Self {
            preview_suffix: format!("-{}.{domain}", identity.sandbox).to_ascii_lowercase(),
            channel,
            file_urls: Semaphore::new(MAX_FILE_URLS),
            arriving: 0.into(),
            identity,
            left: CancellationToken::new(),
        }
    }

    pub fn id(&self) -> &str {
        &self.identity.sandbox
    }

    /// Ends the session, and cancels everything that [`Self::spawn_scoped`] runs.
    pub fn leave(&self) {
        self.channel.shut_down();
        self.left.cancel();
    }

    /// Spawns `work`, which is cancelled when the session ends. Every task that holds one of the
    /// sandbox's sockets must run this way, so that the sandbox's slot can be reused.
    pub fn spawn_scoped(&self, work: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.left.clone().run_until_cancelled_owned(async { drop(work.await) }));
    }

    pub async fn dial(&self, dial: Dial) -> Result<TcpStream> {
        let (reply, socket) =
            wire::ask(&self.channel, &dial, None).await.context("the sandbox has stopped")?;
        reply.map_err(|why| anyhow!(why))?;
        Ok(wire::stream(socket.context("the daemon sent no socket")?)?)
    }

    /// Opens a file in the sandbox, or returns `None` if it doesn't exist.
    pub async fn open(&self, path: &str, user: User) -> Result<Option<Incoming>> {
        let response = self.request(Method::GET, path, user, Body::empty()).await?;
        match response.status() {
            StatusCode::OK => Ok(Some(response.into_body())),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(refusal(response).await),
        }
    }

    pub async fn read(&self, path: &str, user: User, max_mib: u32) -> Result<Option<Bytes>> {
        let Some(body) = self.open(path, user).await? else {
            return Ok(None);
        };
        match Limited::new(body, crate::settings::mib(max_mib)).collect().await {
            Ok(body) => Ok(Some(body.to_bytes())),
            Err(error) if error.is::<http_body_util::LengthLimitError>() => {
                bail!("it is over {max_mib} MiB")
            }
            Err(error) => Err(anyhow!(error)),
        }
    }

    /// Returns the file's absolute path.
    pub async fn write(&self, path: &str, user: User, content: Body) -> Result<String> {
        let response = self.request(Method::POST, path, user, content).await?;
        if !response.status().is_success() {
            return Err(refusal(response).await);
        }
        Ok(json(response).await[0]["path"].as_str().unwrap_or(path).to_owned())
    }

    pub async fn copy_in(&self, source: &Path, path: &str) -> Result<String> {
        let content =
            ReaderStream::with_capacity(tokio::fs::File::open(source).await?, CHUNK_BYTES);
        self.write(path, User::Default, Body::from_stream(content)).await
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        user: User,
        body: Body,
    ) -> Result<Response<Incoming>> {
        let name = matches!(user, User::Root).then_some("root");
        let query = serde_urlencoded::to_string([("path", Some(path)), ("username", name)])?;
        let mut request = Request::builder().method(method).uri(format!("/files?{query}"));
        if let Some(token) = &self.identity.access_token {
            request = request.header(TOKEN_HEADER, token);
        }
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(self.dial(Dial::Envd).await?)).await?;
        self.spawn_scoped(tokio::time::timeout(TRANSFER_TIMEOUT, connection));
        sender.send_request(request.body(body)?).await.context("the guest's agent did not answer")
    }
}

async fn json(response: Response<Incoming>) -> Value {
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
    body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok()).unwrap_or_default()
}

async fn refusal(response: Response<Incoming>) -> anyhow::Error {
    let status = response.status().to_string();
    let answer = json(response).await;
    anyhow!("{:.500}", answer["message"].as_str().unwrap_or(&status).replace(char::is_control, ""))
}
