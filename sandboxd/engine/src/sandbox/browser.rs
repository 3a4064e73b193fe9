//! Joins a running sandbox to the browser pool.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use browser_pool::{BrowserPool, Caller, Dial, Guest, Identity, SandboxBrowser};
use guest_protocol::ENVD_PORT;
use sandboxd_store::SandboxRecord;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::Error;
use crate::guest::{Control, Link};

const DIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// Of a guest's connections that wait for its browser to start.
const MAX_CALLERS: usize = 32;

#[derive(Debug)]
pub struct Browser {
    desk: SandboxBrowser,
    link: Link,
    callers: Arc<Semaphore>,
}

impl Browser {
    pub(super) fn new(pool: Arc<BrowserPool>, link: Link, record: &SandboxRecord) -> Arc<Self> {
        let identity =
            Identity { sandbox: record.id.clone(), access_token: record.access_token.clone() };
        let team = record.team.as_str().to_owned();
        let desk = SandboxBrowser::new(
            pool,
            Arc::new(link.clone()),
            team,
            identity,
            record.lifecycle.own_browser,
        );
        Arc::new(Self { desk, link, callers: Semaphore::new(MAX_CALLERS).into() })
    }

    /// Returns once a client could connect with no wait.
    pub async fn open(&self) -> Result<(), Error> {
        Ok(self.desk.open().await?)
    }

    /// A connection to the endpoint's HTTP server, which will give `url` as its own.
    pub async fn connect(&self, url: String) -> Result<tokio::net::UnixStream, Error> {
        let (ours, theirs) = tokio::net::UnixStream::pair().context("making a socket")?;
        self.desk.serve(Caller::Outside(url), theirs).await?;
        Ok(ours)
    }

    pub fn is_open(&self) -> bool {
        self.desk.is_open()
    }

    pub(super) fn desk(&self) -> &SandboxBrowser {
        &self.desk
    }

    /// Hands on a connection that the guest has made, unread.
    pub(super) fn take_caller(self: &Arc<Self>, socket: OwnedFd) {
        let (browser, Ok(ticket)) = (self.clone(), self.callers.clone().try_acquire_owned()) else {
            return;
        };
        tokio::spawn(async move {
            let serve = async {
                if let Err(error) = browser.desk.serve(Caller::Guest, &socket).await {
                    let _ = timeout(DIAL_TIMEOUT, refuse(socket, &error.into())).await;
                }
            };
            tokio::select! {
                () = browser.link.ended() => {}
                () = serve => drop(ticket),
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
                Dial::Localhost(port) => Control::connect(self)
                    .await?
                    .tunnel(port)
                    .await?
                    .context("nothing listens there")?,
            };
            Ok(stream.hand_over()?)
        };
        timeout(DIAL_TIMEOUT, connect)
            .await
            .map_err(|_| anyhow!("the guest did not answer in {DIAL_TIMEOUT:?}"))?
    }

    async fn ended(&self) {
        Link::ended(self).await;
    }
}

impl From<browser_pool::Error> for Error {
    fn from(error: browser_pool::Error) -> Self {
        use browser_pool::Error::{Failed, Full, Off, Refused, TeamFull};
        match error {
            Off => Self::Unsupported(error.to_string()),
            TeamFull(_) => Self::OverQuota(error.to_string()),
            Full(_) => Self::Busy(error.to_string()),
            Refused(why) => Self::Conflict(why),
            Failed(error) => error.into(),
        }
    }
}
