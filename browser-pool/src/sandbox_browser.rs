//! The daemon's side of a running sandbox's browser. A session is opened on first use, and again
//! whenever the last one has ended through idleness or a crash.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;
use async_trait::async_trait;
use sandboxd_net::channel::Channel;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::pool::Reservation;
use crate::wire::{self, Request};
use crate::{BrowserPool, Caller, Dial, Error, Group, Identity};

const MAX_DIALS: usize = 64;
/// Enough for a session that has just ended, a second in the same dying browser, and a working one.
const ATTEMPTS: usize = 3;

/// One run of a sandbox's VM.
#[async_trait]
pub trait Guest: std::fmt::Debug + Send + Sync {
    async fn dial(&self, dial: Dial) -> anyhow::Result<OwnedFd>;
    async fn ended(&self);
}

#[derive(Debug)]
pub struct SandboxBrowser {
    pool: Arc<BrowserPool>,
    guest: Arc<dyn Guest>,
    /// None if it may have no browser.
    group: Option<Group>,
    identity: Identity,
    wants_dedicated: AtomicBool,
    session: parking_lot::Mutex<Option<Arc<SandboxSession>>>,
    session_lock: Mutex<()>,
}

#[derive(Debug)]
struct SandboxSession {
    channel: Channel,
    is_dedicated: bool,
    reservation: parking_lot::Mutex<Option<Reservation>>,
    ended: CancellationToken,
}

impl SandboxBrowser {
    pub fn new(
        pool: Arc<BrowserPool>,
        guest: Arc<dyn Guest>,
        group: Option<Group>,
        identity: Identity,
        wants_dedicated: bool,
    ) -> Self {
        Self {
            pool,
            guest,
            group,
            identity,
            wants_dedicated: wants_dedicated.into(),
            session: None.into(),
            session_lock: Mutex::default(),
        }
    }

    /// Sets whether the sandbox wants a dedicated browser. It moves, with its state, when the next
    /// client connects.
    pub fn set_dedicated(&self, is_dedicated: bool) {
        self.wants_dedicated.store(is_dedicated, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.current_session().is_some()
    }

    pub async fn open(&self) -> Result<(), Error> {
        self.request(Request::Open, None).await
    }

    /// Passes a client's `socket` to the browser's service, which serves HTTP on it.
    pub async fn serve(&self, caller: Caller, socket: impl AsFd) -> Result<(), Error> {
        self.request(Request::Serve(caller), Some(socket.as_fd())).await
    }

    /// Writes the browser's state to the guest's disk.
    pub async fn save(&self) -> Result<(), Error> {
        let Some(session) = self.current_session() else {
            return Ok(());
        };
        match wire::ask(&session.channel, &Request::Save, None).await {
            Ok((reply, _)) => reply.map_err(Error::Refused),
            // The session has ended. Either it saved its state then, or the state is lost.
            Err(error) if is_closed(&error) => Ok(()),
            Err(error) => Err(anyhow!(error).into()),
        }
    }

    async fn request(&self, request: Request, socket: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        for _ in 0..ATTEMPTS {
            let session = self.session().await?;
            match wire::ask(&session.channel, &request, socket).await {
                Ok((reply, _)) => return reply.map_err(Error::Refused),
                Err(error) if is_closed(&error) => session.end(),
                Err(error) => return Err(anyhow!(error).into()),
            }
        }
        Err(anyhow!("the browser ended each time that the sandbox was put in it").into())
    }

    fn current_session(&self) -> Option<Arc<SandboxSession>> {
        self.session.lock().clone().filter(|session| !session.ended.is_cancelled())
    }

    async fn session(&self) -> Result<Arc<SandboxSession>, Error> {
        let group = self.group.as_ref().ok_or(Error::Disabled)?;
        let _guard = self.session_lock.lock().await;
        let (is_dedicated, old) =
            (self.wants_dedicated.load(Ordering::Relaxed), self.current_session());
        if let Some(old) = old.clone().filter(|old| old.is_dedicated == is_dedicated) {
            return Ok(old);
        }
        let (reservation, channel) = tokio::select! {
            biased;
            () = self.guest.ended() => return Err(Error::Refused("the sandbox has just stopped".into())),
            opened = self.pool.open_session(group, is_dedicated, &self.identity) => opened?,
        };
        if let Some(old) = old {
            self.save().await?;
            old.end();
        }
        // The service sends a greeting on each new session.
        if channel.receive::<()>().await.is_err() {
            reservation.retire_browser();
        }
        let session = Arc::new(SandboxSession {
            channel,
            is_dedicated,
            reservation: Some(reservation).into(),
            ended: CancellationToken::new(),
        });
        tokio::spawn(session.clone().serve_dials(self.guest.clone()));
        *self.session.lock() = Some(session.clone());
        Ok(session)
    }
}

fn is_closed(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

impl SandboxSession {
    fn end(&self) {
        self.ended.cancel();
        self.channel.shut_down();
        self.reservation.lock().take();
    }

    /// Opens the sockets that the service asks for, which lead only into this sandbox.
    async fn serve_dials(self: Arc<Self>, guest: Arc<dyn Guest>) {
        let mut dials = JoinSet::new();
        loop {
            tokio::select! {
                () = guest.ended() => break,
                () = self.ended.cancelled() => break,
                Some(_) = dials.join_next() => {}
                asked = wire::next(&self.channel), if dials.len() < MAX_DIALS => {
                    let (Ok((dial, responder, _)), guest) = (asked, guest.clone()) else { break };
                    dials.spawn(async move { responder.answer(guest.dial(dial).await.map(Some)) });
                }
            }
        }
        self.end();
    }
}
