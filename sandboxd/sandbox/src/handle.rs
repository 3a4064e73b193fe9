//! The handle through which everybody but a sandbox's own task uses it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use parking_lot::RwLock;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Result};
use sandboxd_events::asker;
use sandboxd_machine::{Guest, egress_rules};
use sandboxd_snapshot::Shape;
use sandboxd_store::{Actor, Keep, Network, SandboxRecord, SandboxSpec, StepDetails};
use tokio::sync::{SetOnce, mpsc, oneshot};

use crate::steps::PendingSteps;

const REQUEST_QUEUE: usize = 16;

#[derive(Debug)]
pub struct Sandbox {
    pub(crate) record: RwLock<Arc<SandboxRecord>>,
    /// None from the moment that a pause begins.
    pub(crate) guest: RwLock<Option<Arc<Guest>>>,
    requests: mpsc::Sender<Asked<Request>>,
    kills: mpsc::Sender<Asked<Reply>>,
    /// Set before a kill cuts a step short, whose caller then gets no answer.
    pub(crate) is_killed: AtomicBool,
    /// Set when its task has left it for the next daemon.
    pub(crate) is_detached: AtomicBool,
    /// Set when a move to another node begins, and cleared if that fails.
    pub(crate) is_moving: AtomicBool,
    pub(crate) task_ended: SetOnce<()>,
    pub(crate) steps: PendingSteps,
}

#[derive(Clone, Copy, Debug)]
pub struct Connect {
    /// Never shortens what a running sandbox has left.
    pub timeout_seconds: u32,
    /// Whether a paused sandbox gets at least the timeout that it was created with.
    pub own_timeout: bool,
    /// Whether a paused sandbox gets its memory back, or boots from its disk.
    pub keep: Keep,
}

#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub keep: Keep,
    /// If false, a guest that doesn't answer is paused with its disk, as a power cut would leave it.
    pub needs_healthy_guest: bool,
}

#[derive(Clone, Debug)]
pub struct RollBack {
    pub snapshot: OpenSnapshot,
    pub keep: Keep,
    /// These two are for its history. `step` is the one whose checkpoint the snapshot is.
    pub description: String,
    pub step: Option<u32>,
}

pub type Reply<T = ()> = oneshot::Sender<Result<T>>;
/// With the API key that has asked.
pub type Asked<T> = (T, Option<Actor>);
pub type EditSpec = Box<dyn FnOnce(&mut SandboxSpec) -> Result<()> + Send>;

/// A guest that has booted from a copy of a paused sandbox's disk. It stays while this is held.
#[derive(Debug)]
pub struct DiskCopy {
    pub guest: Arc<Guest>,
}

pub enum Request {
    SetDeadline(Deadline, Reply),
    EditSpec(EditSpec, Reply),
    Pause(Pause, Reply),
    Connect(Connect, Reply<bool>),
    Reach(Reply<Arc<Guest>>),
    CopyDisk(Reply<Option<Arc<DiskCopy>>>),
    Suspend(Reply),
    Snapshot(Keep, Reply<OpenSnapshot>),
    SnapshotFiles(Reply<OpenSnapshot>),
    RollBack(RollBack, Reply),
    StartHistory(Reply),
    DeleteHistory(Reply),
    Resize(Shape, Reply),
    MoveTo(String, Reply),
    /// Does nothing, and so is answered when all earlier requests have been.
    Flush(Reply),
}

#[derive(Clone, Copy)]
pub enum Deadline {
    Exactly(Timestamp),
    AtLeast(Timestamp),
}

impl Sandbox {
    /// Also returns its queues of requests and of kills.
    pub(crate) fn new(
        record: SandboxRecord,
    ) -> (Arc<Self>, mpsc::Receiver<Asked<Request>>, mpsc::Receiver<Asked<Reply>>) {
        let (kills, kill_queue) = mpsc::channel(REQUEST_QUEUE);
        let (requests, queue) = mpsc::channel(REQUEST_QUEUE);
        let sandbox = Self {
            record: Arc::new(record).into(),
            guest: None.into(),
            requests,
            kills,
            is_killed: false.into(),
            is_detached: false.into(),
            is_moving: false.into(),
            task_ended: SetOnce::new(),
            steps: PendingSteps::default(),
        };
        (sandbox.into(), queue, kill_queue)
    }

    /// It lacks the sandbox's variables.
    pub fn record(&self) -> Arc<SandboxRecord> {
        self.record.read().clone()
    }

    /// Its guest, if that is running now.
    pub fn guest(&self) -> Option<Arc<Guest>> {
        self.guest.read().clone()
    }

    /// Its guest, for a user's traffic. This waits for a pause that is under way, and resumes a
    /// paused sandbox if that allows it.
    pub async fn reach(&self) -> Result<Arc<Guest>> {
        match self.guest() {
            Some(guest) => Ok(guest),
            None => self.ask(Request::Reach).await,
        }
    }

    pub async fn end_at(&self, time: Timestamp) -> Result<()> {
        self.ask(|reply| Request::SetDeadline(Deadline::Exactly(time), reply)).await
    }

    pub async fn end_no_sooner_than(&self, time: Timestamp) -> Result<()> {
        self.ask(|reply| Request::SetDeadline(Deadline::AtLeast(time), reply)).await
    }

    /// A guest in which a paused sandbox's files can be read, or none if it runs.
    pub async fn disk_copy(&self) -> Result<Option<Arc<DiskCopy>>> {
        self.ask(Request::CopyDisk).await
    }

    /// Commits a change to its spec, and applies that to its VM if it has one. The variables can't
    /// be changed.
    pub async fn edit_spec(
        &self,
        edit: impl FnOnce(&mut SandboxSpec) + Send + 'static,
    ) -> Result<()> {
        self.try_edit_spec(|spec| {
            edit(spec);
            Ok(())
        })
        .await
    }

    /// If the edit fails, nothing changes.
    pub async fn try_edit_spec(
        &self,
        edit: impl FnOnce(&mut SandboxSpec) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.ask(|reply| Request::EditSpec(Box::new(edit), reply)).await
    }

    /// Replaces the rules for outbound traffic. Open connections that the new ones forbid are
    /// reset.
    pub async fn set_egress(&self, network: Network) -> Result<()> {
        egress_rules(&network)?;
        self.edit_spec(move |spec| spec.network.replace_outbound(network)).await
    }

    /// Returns once the snapshot would survive a power cut.
    pub async fn pause(&self, keep: Keep) -> Result<()> {
        self.pause_with(Pause { keep, needs_healthy_guest: true }).await
    }

    pub async fn pause_with(&self, pause: Pause) -> Result<()> {
        self.ask(|reply| Request::Pause(pause, reply)).await
    }

    /// Pauses it whatever its team's quotas say, and with its disk alone if need be.
    pub async fn suspend(&self) -> Result<()> {
        self.ask(Request::Suspend).await
    }

    /// Resumes it if it is paused. Returns whether the API had reported it as paused.
    pub async fn connect(&self, connect: Connect) -> Result<bool> {
        self.ask(|reply| Request::Connect(connect, reply)).await
    }

    /// Returns once the kill is committed and the VMM has been sent its signal. Its slot is cleaned
    /// afterwards. It goes before other requests, and cuts a save or a start short.
    pub async fn kill(&self) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.kills.send((reply, asker())).await;
        self.wait_for(answer).await
    }

    /// Takes a snapshot of it, or returns the one that it is paused in.
    pub async fn snapshot(&self, keep: Keep) -> Result<OpenSnapshot> {
        self.ask(|reply| Request::Snapshot(keep, reply)).await
    }

    /// A snapshot from which its files can be read. This neither resumes it nor is an event.
    pub async fn snapshot_files(&self) -> Result<OpenSnapshot> {
        self.ask(Request::SnapshotFiles).await
    }

    pub async fn roll_back(&self, to: RollBack) -> Result<()> {
        self.ask(|reply| Request::RollBack(to, reply)).await
    }

    pub async fn start_history(&self) -> Result<()> {
        self.ask(Request::StartHistory).await
    }

    /// It takes no more checkpoints, and those that it has are deleted.
    pub async fn delete_history(&self) -> Result<()> {
        self.ask(Request::DeleteHistory).await
    }

    /// Says that a step has ended in `guest`. If the sandbox keeps a history, it takes a checkpoint
    /// before it answers any later request.
    pub fn note_step(&self, details: StepDetails, guest: Weak<Guest>) {
        if self.record().spec.history {
            self.steps.add(details, guest);
        }
    }

    /// Waits until a new step can't change what the checkpoints of earlier ones have.
    pub async fn ready_for_step(&self) {
        tokio::select! {
            biased;
            () = self.steps.released() => {}
            _ = self.task_ended.wait() => {}
        }
    }

    /// Boots its files in another size, whether it runs or is paused.
    pub async fn resize(&self, shape: Shape) -> Result<()> {
        self.ask(|reply| Request::Resize(shape, reply)).await
    }

    /// Pauses it if it runs, and makes another node its owner.
    pub async fn move_to(&self, node: String) -> Result<()> {
        self.ask(|reply| Request::MoveTo(node, reply)).await
    }

    /// If it is moving, [`Self::flush`] and then ask again where it is.
    pub fn is_moving(&self) -> bool {
        self.is_moving.load(Ordering::SeqCst)
    }

    /// Waits until its task has answered all earlier requests, and has acted on a lost VM or a
    /// deadline that has passed.
    pub async fn flush(&self) {
        let _ = self.ask(Request::Flush).await;
    }

    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If the task has ended, the reply is dropped here.
        let _ = self.requests.send((request(reply), asker())).await;
        self.wait_for(answer).await
    }

    /// A request that is queued just as the queue closes stays in it, and so does its reply.
    async fn wait_for<T>(&self, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        let answer = tokio::select! {
            biased;
            answer = answer => answer.ok(),
            _ = self.task_ended.wait() => None,
        };
        answer.ok_or_else(|| self.explain_no_answer())?
    }

    fn explain_no_answer(&self) -> Error {
        let id = &self.record().id;
        if self.is_killed.load(Ordering::SeqCst) {
            Error::NotFound(format!("sandbox {id} was not found: it was killed"))
        } else if self.is_detached.load(Ordering::SeqCst) {
            Error::stopping()
        } else if !self.requests.is_closed() {
            Error::panicked()
        } else if self.is_moving() {
            Error::Busy(format!("sandbox {id} has just moved; try again"))
        } else {
            Error::NotFound(format!("sandbox {id} was not found: it has just ended"))
        }
    }
}
