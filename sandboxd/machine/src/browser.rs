//! Joins a running sandbox to the browser pool.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use browser_pool::{BrowserPool, Caller, Dial, Group, Guest, Identity, SandboxBrowser, vm};
use guest_protocol::ENVD_PORT;
use sandboxd_common::Error;
use sandboxd_store::{SandboxRecord, SandboxSpec};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::control::Control;
use crate::link::Link;

const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// Half of what E2B's clients wait for a pause.
const SAVE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most connections from a guest that may wait for its browser to start.
const MAX_CALLERS: usize = 32;

#[derive(Debug)]
pub struct Browser {
    inner: SandboxBrowser,
    link: Link,
    callers: Arc<Semaphore>,
    revocations: watch::Sender<u64>,
}

impl Browser {
    pub(crate) fn new(pool: Arc<BrowserPool>, link: Link, record: &SandboxRecord) -> Arc<Self> {
        let identity =
            Identity { sandbox: record.id.clone(), access_token: record.access_token.clone() };
        let spec = &record.spec;
        let group = Group { team: record.team.as_str().into(), name: spec.browser_group.clone() };
        let (guest, group) = (Arc::new(link.clone()), Some(group).filter(|_| !spec.no_browser));
        Arc::new(Self {
            inner: SandboxBrowser::new(pool, guest, group, identity, spec.own_browser),
            link,
            callers: Semaphore::new(MAX_CALLERS).into(),
            revocations: watch::Sender::new(spec.browser_revocations),
        })
    }

    /// Returns once a client could connect with no wait.
    pub async fn open(&self) -> Result<(), Error> {
        self.inner.open().await.map_err(explain)
    }

    /// A connection to the endpoint's HTTP server.
    pub async fn connect(&self, caller: Caller) -> Result<tokio::net::UnixStream, Error> {
        let (ours, theirs) = tokio::net::UnixStream::pair().context("making a socket")?;
        self.inner.serve(caller, theirs).await.map_err(explain)?;
        Ok(ours)
    }

    pub fn is_open(&self) -> bool {
        self.inner.is_open()
    }

    /// It moves to a dedicated browser, or away from one, when its next client connects.
    pub fn reconfigure(&self, spec: &SandboxSpec) {
        self.inner.set_dedicated(spec.own_browser);
        self.revocations.send_replace(spec.browser_revocations);
    }

    /// Resolves when the URLs that were given out after so many revocations have ended.
    pub async fn revoked(&self, revocations: u64) {
        // The sender is ours, so waiting can't fail.
        let _ = self.revocations.subscribe().wait_for(|&now| now > revocations).await;
    }

    /// Writes the browser's state to the guest's disk, where a snapshot includes it.
    pub async fn save(&self) -> Result<(), Error> {
        // Not a conflict, which E2B's clients would take for a sandbox that is paused already.
        match timeout(SAVE_TIMEOUT, self.inner.save()).await {
            Ok(saved) => saved.map_err(|error| Error::Busy(error.to_string())),
            Err(_) => {
                Err(Error::Busy(format!("the browser's state was not saved in {SAVE_TIMEOUT:?}")))
            }
        }
    }

    /// Hands on a connection that the guest has made, unread.
    pub fn accept_from_guest(self: &Arc<Self>, socket: OwnedFd) {
        let (browser, Ok(permit)) = (self.clone(), self.callers.clone().try_acquire_owned()) else {
            return;
        };
        tokio::spawn(async move {
            let serve = async {
                if let Err(error) = browser.inner.serve(Caller::Guest, &socket).await {
                    let _ = timeout(DIAL_TIMEOUT, refuse(socket, &explain(error))).await;
                }
            };
            tokio::select! {
                () = browser.link.ended() => {}
                () = serve => drop(permit),
            }
        });
    }
}

async fn refuse(socket: OwnedFd, error: &Error) -> std::io::Result<()> {
    let why = match error {
        Error::Internal(error) => {
            tracing::error!("{error:#}");
            "the browser did not start; the daemon's log says why".into()
        }
        error => error.to_string(),
    };
    rustix::io::ioctl_fionbio(&socket, true)?;
    let mut guest = TcpStream::from_std(socket.into())?;
    guest
        .write_all(
            format!("HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n{why}\n")
                .as_bytes(),
        )
        .await?;
    guest.shutdown().await?;
    // Closing with its request unread would reset the connection.
    tokio::io::copy(&mut guest, &mut tokio::io::sink()).await.map(drop)
}

#[async_trait]
impl Guest for Link {
    async fn dial(&self, dial: Dial) -> Result<OwnedFd> {
        let connect = async {
            let stream = match dial {
                Dial::Envd => self.connect(ENVD_PORT).await?,
                Dial::Egress => self.connect_to_egress().await?,
                // Through the agent, so that the server sees a caller on its loopback.
                Dial::Localhost(port) => {
                    Control::connect(self)
                        .await?
                        .tunnel(port)
                        .await?
                        .context("nothing listens there")?
                        .1
                }
            };
            Ok(stream.hand_over()?)
        };
        self.timeout(DIAL_TIMEOUT, connect)
            .await
            .ok_or_else(|| anyhow!("the guest did not answer in {DIAL_TIMEOUT:?}"))?
    }

    async fn ended(&self) {
        Link::ended(self).await;
    }
}

#[async_trait]
impl vm::Connector for Link {
    async fn connect(&self) -> std::io::Result<OwnedFd> {
        Link::connect(self, vm::PORT).await?.hand_over()
    }
}

fn explain(error: browser_pool::Error) -> Error {
    use browser_pool::Error::{Disabled, Failed, Full, NoMemory, Off, Refused, TeamFull};
    match error {
        Off => Error::Unsupported(error.to_string()),
        TeamFull(_) => Error::OverQuota(error.to_string()),
        Full(_) | NoMemory(_) => Error::Busy(error.to_string()),
        Disabled => Error::Conflict(error.to_string()),
        Refused(why) => Error::Conflict(why),
        Failed(error) => error.into(),
    }
}
