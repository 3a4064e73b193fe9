//! A sandbox. One task owns it; everybody else queues requests and reads what it publishes.
//!
//! ```text
//!                              pause, timeout, idleness, or the daemon stops
//!  create --> running ----------------------------------------------------> paused
//!     |        |  ^  \-- its VM is lost, and its disk is kept ------------> |  |
//!     v        |  '------------------- connect, rollback or traffic --------'  | kill, retention, or
//!  no trace    | kill or timeout                                               | the timeout, unless
//!              '--------------------------------> ended <----------------------' its owner paused it
//! ```
//!
//! A pause or a resume that fails changes nothing. A change is in the database before it is
//! acknowledged, so a daemon that dies loses none, and the next one adopts what runs. In a
//! cluster, a paused sandbox may pass to another node, where a new task takes it up.

mod browser;
mod live;
mod loss;
mod moves;
mod policy;
mod run;
mod save;
mod task;
mod transitions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use jiff::Timestamp;
use parking_lot::RwLock;
use sandboxd_net::egress::Rules;
use sandboxd_store::{Cause, Keep, Network, Paused, SandboxRecord, Store, Unavailable};
use tokio::sync::{mpsc, oneshot};

pub use self::browser::Browser;
pub use self::live::Live;
pub(crate) use self::run::Run;
pub(crate) use self::task::supervise;
use crate::Error;
use crate::seed::Saved;

#[derive(Debug)]
pub struct Sandbox {
    record: RwLock<Arc<SandboxRecord>>,
    /// None from the moment that a pause begins.
    live: RwLock<Option<Arc<Live>>>,
    orders: mpsc::Sender<Order>,
    /// Whether its task has left it for the next daemon.
    is_left: AtomicBool,
    /// From the start of a move to another node, unless that fails.
    is_moving: AtomicBool,
    /// Whether a write that failed may yet have changed its row.
    is_row_unsure: AtomicBool,
}

#[derive(Clone, Copy, Debug)]
pub struct Connect {
    /// Never shortens what a running sandbox has left.
    pub timeout_seconds: u32,
    /// A paused one gets no less than the timeout that it was created with.
    pub own_timeout: bool,
    /// What a paused one gets back.
    pub keep: Keep,
}

type Reply<T = ()> = oneshot::Sender<Result<T, Error>>;

#[derive(Debug)]
enum Order {
    Change(Change, Reply),
    Pause(Keep, Reply),
    Connect(Connect, Reply<bool>),
    Reach(Reply<Arc<Live>>),
    Checkpoint(Keep, Reply<Saved>),
    RollBack(Saved, Keep, Reply),
    Kill(Reply),
    MoveTo(String, Reply),
    /// Is answered when all before it has been done.
    Nothing(Reply),
}

#[derive(Debug)]
enum Change {
    EndAt(Timestamp),
    EndNoSoonerThan(Timestamp),
    /// Only the fields on egress count.
    Egress(Network),
    Retention(Option<u32>),
    OwnBrowser(bool),
}

impl Sandbox {
    pub fn record(&self) -> Arc<SandboxRecord> {
        self.record.read().clone()
    }

    /// Its VM, if it has one now.
    pub fn live(&self) -> Option<Arc<Live>> {
        self.live.read().clone()
    }

    /// Its VM, for a user's traffic. That waits out a pause, and resumes a sandbox that allows it.
    pub async fn reach(&self) -> Result<Arc<Live>, Error> {
        match self.live() {
            Some(live) => Ok(live),
            None => self.order(Order::Reach).await,
        }
    }

    pub async fn end_at(&self, time: Timestamp) -> Result<(), Error> {
        self.change(Change::EndAt(time)).await
    }

    pub async fn end_no_sooner_than(&self, time: Timestamp) -> Result<(), Error> {
        self.change(Change::EndNoSoonerThan(time)).await
    }

    /// Replaces the egress rules. Open connections that the new ones forbid are reset.
    pub async fn set_egress(&self, network: Network) -> Result<(), Error> {
        self.change(Change::Egress(network)).await
    }

    pub async fn set_retention(&self, seconds: Option<u32>) -> Result<(), Error> {
        self.change(Change::Retention(seconds)).await
    }

    /// Whether it is to have a browser to itself. Its next client finds it moved.
    pub async fn set_own_browser(&self, is_own: bool) -> Result<(), Error> {
        self.change(Change::OwnBrowser(is_own)).await
    }

    /// Returns once the snapshot would survive a power cut.
    pub async fn pause(&self, keep: Keep) -> Result<(), Error> {
        self.order(|reply| Order::Pause(keep, reply)).await
    }

    /// Says whether it had seemed paused.
    pub async fn connect(&self, connect: Connect) -> Result<bool, Error> {
        self.order(|reply| Order::Connect(connect, reply)).await
    }

    /// Returns once that is committed and the VMM has been sent its signal. Its slot is cleaned afterwards.
    pub async fn kill(&self) -> Result<(), Error> {
        self.order(Order::Kill).await
    }

    /// A snapshot of it as it is now, which a paused sandbox has already.
    pub(crate) async fn checkpoint(&self, keep: Keep) -> Result<Saved, Error> {
        self.order(|reply| Order::Checkpoint(keep, reply)).await
    }

    pub(crate) async fn roll_back(&self, saved: Saved, keep: Keep) -> Result<(), Error> {
        self.order(|reply| Order::RollBack(saved, keep, reply)).await
    }

    pub(crate) async fn move_to(&self, node: String) -> Result<(), Error> {
        self.order(|reply| Order::MoveTo(node, reply)).await
    }

    /// If so, ask again where it is once it has [settled](Self::settled).
    pub fn is_moving(&self) -> bool {
        self.is_moving.load(Ordering::SeqCst)
    }

    /// Waits until its task has done what it had to do.
    pub async fn settled(&self) {
        let _ = self.order(Order::Nothing).await;
    }

    async fn write_row(&self, store: &Store, record: &SandboxRecord) -> anyhow::Result<()> {
        let written = store.update_sandbox(record).await;
        let is_unsure = written.as_ref().is_err_and(|error| error.is::<Unavailable>());
        self.is_row_unsure.store(is_unsure, Ordering::SeqCst);
        written
    }

    async fn change(&self, change: Change) -> Result<(), Error> {
        self.order(|reply| Order::Change(change, reply)).await
    }

    async fn order<T>(&self, order: impl FnOnce(Reply<T>) -> Order) -> Result<T, Error> {
        let (reply, done) = oneshot::channel();
        // If the task has ended, the reply is dropped here.
        let _ = self.orders.send(order(reply)).await;
        done.await.map_err(|_| match self.is_left.load(Ordering::SeqCst) {
            true => Error::stopping(),
            false if !self.orders.is_closed() => Error::panicked(),
            false if self.is_moving() => {
                Error::Busy(format!("sandbox {} has just moved; try again", self.record().id))
            }
            false => Error::NotFound(format!(
                "sandbox {} was not found: it has just ended",
                self.record().id
            )),
        })?
    }
}

pub(crate) fn rules(network: &Network) -> Result<Rules, Error> {
    let internet = network.allow_internet_access.unwrap_or(true);
    Rules::parse(&network.allow_out, &network.deny_out, internet).map_err(Error::Invalid)
}

pub(crate) fn explain_pause(paused: &Paused) -> String {
    match (paused.cause, &paused.fault) {
        (Cause::Crash, Some(fault)) if paused.keep == Keep::Memory => format!(
            "it is paused, and connect resumes it as it was at its last pause or rollback, \
             because {fault}"
        ),
        (_, Some(fault)) if paused.keep == Keep::Memory => {
            format!("it is paused and can't resume, after {fault}")
        }
        (_, Some(fault)) => {
            format!("it is paused, and connect boots it from its disk, because {fault}")
        }
        (_, None) => "it is paused, and connect resumes it".into(),
    }
}
