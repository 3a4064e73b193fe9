//! The messages between the daemon and a browser's service.
//!
//! On the service's main channel, the daemon sends [`Start`] and gets a [`Reply`] that says
//! whether Chromium started. It then sends an [`Opening`] with a new channel for each sandbox's
//! session. On a session's channel the daemon sends [`Request`]s and the service sends [`Dial`]s. A
//! session ends when either side closes its channel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Context;
use sandboxd_net::channel::{self, Channel};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use crate::Settings;

pub type Reply = Result<(), String>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Start {
    pub settings: Settings,
    /// Whether to show a page first, so that a template has what all first pages need.
    pub warms_up: bool,
}

impl Start {
    pub async fn send(self, service: &Channel) -> anyhow::Result<()> {
        service.send(&self, &[]).await?;
        let (reply, _): (Reply, _) =
            service.receive().await.context("its service ended; the daemon's log says why")?;
        reply.map_err(anyhow::Error::msg)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opening {
    pub identity: Identity,
    /// The sandbox's ports are at `<port>-<id>.<domain>`.
    pub domain: String,
    /// Whether the browser will never serve another sandbox.
    pub is_alone: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox: String,
    /// The token for reading and writing the sandbox's files.
    pub access_token: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered once the saved state has been restored in the browser.
    Open,
    /// Carries a client's socket, which the service reads only if it accepts the request.
    Serve(Caller),
    Save,
}

/// Where a client has connected from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Caller {
    Guest,
    /// From outside the sandbox. Holds the endpoint's WebSocket URL.
    Outside(String),
    /// The same, for a client that may only watch.
    Viewer(String),
}

/// The service's request for a connected socket.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Dial {
    Envd,
    Localhost(u16),
    /// A connection to the egress process, which must then be told the destination.
    Egress,
}

/// Sends a request and waits for its reply. Each request carries its own reply socket, so any
/// number may be pending. An error means that the other side has gone.
pub async fn ask(
    channel: &Channel,
    request: &(impl Serialize + Sync),
    socket: Option<BorrowedFd<'_>>,
) -> io::Result<(Reply, Option<OwnedFd>)> {
    let (ours, theirs) = channel::pair()?;
    let fds: Vec<_> = [theirs.as_fd()].into_iter().chain(socket).collect();
    channel.send(request, &fds).await?;
    drop(theirs);
    let (reply, mut fds) = Channel::new(ours)?.receive().await?;
    Ok((reply, fds.pop()))
}

pub async fn next<T: DeserializeOwned>(
    channel: &Channel,
) -> io::Result<(T, Responder, Option<OwnedFd>)> {
    let (request, fds) = channel.receive().await?;
    let mut fds = fds.into_iter();
    Ok((request, Responder(fds.next().ok_or(io::ErrorKind::InvalidData)?), fds.next()))
}

pub struct Responder(OwnedFd);

impl Responder {
    pub fn answer(self, outcome: anyhow::Result<Option<OwnedFd>>) {
        let reply: Reply = outcome
            .as_ref()
            .map(drop)
            .map_err(|error| format!("{error:#}").chars().take(2000).collect());
        let fds: Vec<_> = outcome.iter().flatten().map(AsFd::as_fd).collect();
        // The requester may have given up.
        let _ = channel::send(&self.0, &reply, &fds);
    }
}

/// Wraps a connected socket for async I/O. The socket may be a Unix one, for which reads and writes
/// work the same.
pub fn stream(socket: OwnedFd) -> io::Result<TcpStream> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    TcpStream::from_std(socket.into())
}
