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

use crate::pool::Place;
use crate::wire::{self, Order};
use crate::{BrowserPool, Caller, Dial, Error, Identity};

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
    team: String,
    identity: Identity,
    wants_own: AtomicBool,
    seat: parking_lot::Mutex<Option<Arc<Seat>>>,
    seating: Mutex<()>,
}

#[derive(Debug)]
struct Seat {
    channel: Channel,
    is_own: bool,
    place: parking_lot::Mutex<Option<Place>>,
    ended: CancellationToken,
}

impl SandboxBrowser {
    pub fn new(
        pool: Arc<BrowserPool>,
        guest: Arc<dyn Guest>,
        team: String,
        identity: Identity,
        wants_own: bool,
    ) -> Self {
        Self {
            pool,
            guest,
            team,
            identity,
            wants_own: wants_own.into(),
            seat: None.into(),
            seating: Mutex::default(),
        }
    }

    /// Sets whether the sandbox wants a dedicated browser. It moves, with its state, when the next
    /// client connects.
    pub fn want_own(&self, is_own: bool) {
        self.wants_own.store(is_own, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.present_seat().is_some()
    }

    pub async fn open(&self) -> Result<(), Error> {
        self.order(Order::Open, None).await
    }

    /// Passes a client's `socket` to the browser's service, which serves HTTP on it.
    pub async fn serve(&self, caller: Caller, socket: impl AsFd) -> Result<(), Error> {
        self.order(Order::Serve(caller), Some(socket.as_fd())).await
    }

    /// Writes the browser's state to the guest's disk.
    pub async fn save(&self) -> Result<(), Error> {
        let Some(seat) = self.present_seat() else {
            return Ok(());
        };
        match wire::ask(&seat.channel, &Order::Save, None).await {
            Ok((verdict, _)) => verdict.map_err(Error::Refused),
            // The session has ended. Either it saved its state then, or the state is lost.
            Err(error) if is_closed(&error) => Ok(()),
            Err(error) => Err(anyhow!(error).into()),
        }
    }

    async fn order(&self, order: Order, socket: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        for _ in 0..ATTEMPTS {
            let seat = self.seat().await?;
            match wire::ask(&seat.channel, &order, socket).await {
                Ok((verdict, _)) => return verdict.map_err(Error::Refused),
                Err(error) if is_closed(&error) => seat.end(),
                Err(error) => return Err(anyhow!(error).into()),
            }
        }
        Err(anyhow!("the browser ended each time that the sandbox was put in it").into())
    }

    fn present_seat(&self) -> Option<Arc<Seat>> {
        self.seat.lock().clone().filter(|seat| !seat.ended.is_cancelled())
    }

    async fn seat(&self) -> Result<Arc<Seat>, Error> {
        let _turn = self.seating.lock().await;
        let (is_own, old) = (self.wants_own.load(Ordering::Relaxed), self.present_seat());
        if let Some(old) = old.clone().filter(|old| old.is_own == is_own) {
            return Ok(old);
        }
        let (place, channel) = tokio::select! {
            biased;
            () = self.guest.ended() => return Err(Error::Refused("the sandbox has just stopped".into())),
            seated = self.pool.seat(&self.team, is_own, &self.identity) => seated?,
        };
        if let Some(old) = old {
            self.save().await?;
            old.end();
        }
        // The service sends a greeting on each new session.
        if channel.receive::<()>().await.is_err() {
            place.condemn();
        }
        let seat = Arc::new(Seat {
            channel,
            is_own,
            place: Some(place).into(),
            ended: CancellationToken::new(),
        });
        tokio::spawn(seat.clone().attend(self.guest.clone()));
        *self.seat.lock() = Some(seat.clone());
        Ok(seat)
    }
}

fn is_closed(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

impl Seat {
    fn end(&self) {
        self.ended.cancel();
        self.channel.shut_down();
        self.place.lock().take();
    }

    /// Opens the sockets that the service asks for, which lead only into this sandbox.
    async fn attend(self: Arc<Self>, guest: Arc<dyn Guest>) {
        let mut dials = JoinSet::new();
        loop {
            tokio::select! {
                () = guest.ended() => break,
                () = self.ended.cancelled() => break,
                Some(_) = dials.join_next() => {}
                asked = wire::next(&self.channel), if dials.len() < MAX_DIALS => {
                    let (Ok((dial, asker, _)), guest) = (asked, guest.clone()) else { break };
                    dials.spawn(async move { asker.answer(guest.dial(dial).await.map(Some)) });
                }
            }
        }
        self.end();
    }
}
