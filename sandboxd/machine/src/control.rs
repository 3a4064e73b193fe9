//! One connection to the agent. `guest_protocol` describes the calls.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::TryStreamExt;
use guest_protocol::{CONTROL_PORT, Copy, Identity, NextTimer, Root, Settle, Trim, Trimmed, Wake};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::http::request::Builder;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use crate::link::{Link, Stream};
use crate::text::printable;

/// For a reply that holds nothing, or an error.
const MAX_REPLY_BYTES: usize = 64 << 10;
const CONNECTING: &str = "connecting to the guest's agent";

pub type GuestBody = UnsyncBoxBody<Bytes, tower::BoxError>;

#[derive(Debug)]
pub struct Control(SendRequest<GuestBody>);

impl Control {
    pub async fn connect(link: &Link) -> Result<Self> {
        Self::connect_to(link, CONTROL_PORT).await
    }

    /// Opens a connection that outlasts any pause, as a standby's must. It has no keepalive, so
    /// each call needs a timeout of its own.
    pub async fn connect_lasting(link: &Link) -> Result<Self> {
        let stream = link.connect(CONTROL_PORT).await.context(CONNECTING)?;
        stream.stop_probing()?;
        Self::over(stream).await
    }

    pub(crate) async fn connect_to(link: &Link, port: u16) -> Result<Self> {
        Self::over(link.connect(port).await.context(CONNECTING)?).await
    }

    pub(crate) async fn over(stream: Stream) -> Result<Self> {
        // A template must hold no trace of a connection, or a clone's first could clash with it.
        stream.close_abruptly()?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Self(sender))
    }

    pub async fn ready(&mut self) -> Result<()> {
        self.call(Request::get("/ready"), Vec::new()).await.map(drop)
    }

    pub(crate) async fn complete_root(&mut self, root: &Root) -> Result<()> {
        self.post("/root", root).await
    }

    pub(crate) async fn identify(&mut self, identity: &Identity) -> Result<()> {
        self.post("/identity", identity).await
    }

    /// Readies the guest for a snapshot: it syncs its disk and freezes its commands until it is
    /// woken. With `flush_all` it waits for all unwritten data, and otherwise only a few seconds.
    pub async fn quiesce(&mut self, flush_all: bool) -> Result<()> {
        self.post("/settle", &Settle { whole: flush_all }).await
    }

    pub(crate) async fn wake(&mut self, wake: Wake) -> Result<()> {
        self.post("/wake", &wake).await
    }

    /// Unpacks a tar in the guest. If that is empty, it only makes the destination, as a folder.
    pub async fn copy(&mut self, copy: &Copy, tar: impl AsyncRead + Send + 'static) -> Result<()> {
        let frames = ReaderStream::with_capacity(tar, 256 << 10).map_ok(Frame::data).err_into();
        let path = format!("/copy?{}", serde_urlencoded::to_string(copy)?);
        self.open(Request::post(path), StreamBody::new(frames).boxed_unsync()).await.map(drop)
    }

    pub async fn layer(&mut self) -> Result<Incoming> {
        self.open(Request::get("/layer"), whole(Vec::new())).await
    }

    async fn post(&mut self, path: &str, body: &impl Serialize) -> Result<()> {
        self.call(post_json(path), serde_json::to_vec(body)?).await.map(drop)
    }

    pub(crate) async fn trim(&mut self, trim: Trim) -> Result<Trimmed> {
        self.ask(post_json("/trim"), serde_json::to_vec(&trim)?).await
    }

    pub(crate) async fn next_timer(&mut self) -> Result<NextTimer> {
        self.ask(Request::get("/next-timer"), Vec::new()).await
    }

    async fn ask<T: DeserializeOwned>(&mut self, request: Builder, body: Vec<u8>) -> Result<T> {
        parse(&self.call(request, body).await?)
    }

    /// None if the agent is from a release that lacks the call.
    pub(crate) async fn post_if_known<T: DeserializeOwned>(
        &mut self,
        path: &str,
        body: &impl Serialize,
        max_bytes: usize,
    ) -> Result<Option<T>> {
        let response = self.send(post_json(path), whole(serde_json::to_vec(body)?)).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        parse(&read(body_of(response).await?, max_bytes).await?)
    }

    pub(crate) async fn get(&mut self, path: &str) -> Result<Incoming> {
        self.open(Request::get(path), whole(Vec::new())).await
    }

    /// A stream to a port on the guest's loopback, or none if nothing listens there. It comes with
    /// what has been read from it already, if the server speaks first.
    pub(crate) async fn tunnel(self, port: u16) -> Result<Option<(Bytes, Stream)>> {
        self.upgrade(&format!("/tunnel/{port}")).await
    }

    /// For each of the identity's mounts, why it has failed.
    pub async fn mount_failures(&mut self) -> Result<Vec<Option<String>>> {
        let failures: Vec<Option<String>> = self.ask(Request::get("/mounts"), Vec::new()).await?;
        Ok(failures.into_iter().map(|it| it.map(|why| printable(why.as_bytes()))).collect())
    }

    /// Opens a mount's connections for requests and for recalls, or none if the guest lacks it.
    pub async fn connect_mount(link: &Link, index: usize) -> Result<Option<[OwnedFd; 2]>> {
        let open = async |name| {
            let path = format!("/mounts/{index}/{name}");
            let stream = Self::connect_lasting(link).await?.upgrade(&path).await?;
            anyhow::Ok(stream.map(|(_, stream)| stream.hand_over()).transpose()?)
        };
        Ok(open("requests").await?.zip(open("recalls").await?).map(Into::into))
    }

    async fn upgrade(mut self, path: &str) -> Result<Option<(Bytes, Stream)>> {
        let request =
            Request::get(path).header(header::CONNECTION, "upgrade").header(header::UPGRADE, "tcp");
        let response = self.send(request, whole(Vec::new())).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(None);
        }
        let parts = hyper::upgrade::on(response).await?.downcast::<TokioIo<Stream>>();
        let parts = parts.expect("that is what it was made from");
        let stream = parts.io.into_inner();
        stream.close_gracefully()?;
        Ok(Some((parts.read_buf, stream)))
    }

    async fn call(&mut self, request: Builder, body: Vec<u8>) -> Result<Vec<u8>> {
        read(self.open(request, whole(body)).await?, MAX_REPLY_BYTES).await
    }

    pub(crate) async fn open(&mut self, request: Builder, body: GuestBody) -> Result<Incoming> {
        body_of(self.send(request, body).await?).await
    }

    async fn send(&mut self, request: Builder, body: GuestBody) -> Result<Response<Incoming>> {
        self.0.ready().await?;
        Ok(self.0.send_request(request.body(body)?).await?)
    }
}

fn post_json(path: &str) -> Builder {
    Request::post(path).header(header::CONTENT_TYPE, "application/json")
}

fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<T> {
    serde_json::from_slice(reply).context("the guest's agent sent a malformed reply")
}

async fn body_of(response: Response<Incoming>) -> Result<Incoming> {
    let (head, body) = response.into_parts();
    if !head.status.is_success() {
        let error: serde_json::Value =
            serde_json::from_slice(&read(body, MAX_REPLY_BYTES).await?).unwrap_or_default();
        let message = printable(error["message"].as_str().unwrap_or_default().as_bytes());
        bail!("the guest's agent answered {}: {message}", head.status);
    }
    Ok(body)
}

/// It keeps no list of the pieces, which could take many times their size.
pub(crate) async fn read(mut body: Incoming, max_bytes: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let piece = frame?.into_data().unwrap_or_default();
        ensure!(
            bytes.len() + piece.len() <= max_bytes,
            "the guest's agent sent a reply of over {} KiB",
            max_bytes >> 10
        );
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}

pub(crate) fn whole(bytes: Vec<u8>) -> GuestBody {
    Full::from(bytes).map_err(Into::into).boxed_unsync()
}
