//! The task that owns a sandbox: it takes one event at a time, and does what the policy says.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use jiff::Timestamp;
use sandboxd_jail::StoppedSlot;
use sandboxd_store::{Cause, Keep, Network, SandboxRecord};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::Instrument;

use super::policy::{Event, Move, deadline, decide};
use super::run::Finding;
use super::save::{ASKED_TIMEOUT, Then, What};
use super::{Change, Connect, Live, Order, Run, Sandbox, rules};
use crate::admission::Reservation;
use crate::cluster::{Need, Ticket};
use crate::error::catch_panic;
use crate::seed::Saved;
use crate::{Engine, Error};

const ORDER_QUEUE: usize = 16;
/// A deadline is a time of day, and the host's clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const REWRITE_DELAY: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// As on E2B, a sandbox that traffic has resumed gets at least this long.
const LEAST_WOKEN_SECONDS: u32 = 300;

pub(super) struct Task {
    pub engine: Arc<Engine>,
    pub sandbox: Arc<Sandbox>,
    pub run: Option<Run>,
    /// The slot of its lost VM, until that disk is in a snapshot, and when to try saving it.
    pub stopped: Option<StoppedSlot>,
    pub save_at: Instant,
    /// Held for as long as it seems to run, so that one that is idle can always wake.
    pub reservation: Option<Reservation>,
    orders: mpsc::Receiver<Order>,
    _ticket: Ticket,
    /// After a pause at its timeout, or a resume on its arrival, has failed, when to try again.
    retry_at: Instant,
    /// How many orders were waiting when its deadline was seen to have passed. They came in time.
    timely_orders: Option<usize>,
}

/// Starts the task for a sandbox whose row is in the database, and lists the sandbox.
pub(crate) fn supervise(
    engine: &Arc<Engine>,
    ticket: Ticket,
    record: SandboxRecord,
    run: Option<Run>,
    reservation: Option<Reservation>,
) -> Arc<Sandbox> {
    let stopped = engine.stopped_slots.claim(&record);
    let span = tracing::info_span!(parent: None, "sandbox", id = record.id);
    let (sender, orders) = mpsc::channel(ORDER_QUEUE);
    let sandbox = Arc::new(Sandbox {
        record: Arc::new(record).into(),
        live: None.into(),
        orders: sender,
        is_left: false.into(),
        is_moving: false.into(),
        is_row_unsure: false.into(),
    });
    let task = Task {
        engine: engine.clone(),
        sandbox: sandbox.clone(),
        run,
        stopped,
        save_at: Instant::now(),
        reservation,
        orders,
        _ticket: ticket,
        retry_at: Instant::now(),
        timely_orders: None,
    };
    task.publish_vm();
    engine.sandboxes.write().insert(sandbox.record().id.clone(), sandbox.clone());
    engine.tasks.spawn(task.live().instrument(span));
    sandbox
}

enum Input {
    Order(Order),
    /// The cause for the metrics, and the reason, should the sandbox end of it.
    Event(Event, &'static str, String),
    /// The node's lease has lapsed, so its VM is frozen.
    Fenced,
    RowUnsure,
    VmStopped,
    DiskUnsaved,
}

impl Task {
    async fn live(mut self) {
        if self.run.as_ref().is_some_and(Run::may_be_stopped) {
            Box::pin(self.carry_on()).await;
        }
        loop {
            // Boxed, so that a sandbox that only waits takes little memory.
            let step = async {
                let input = self.next().await;
                Box::pin(self.handle(input)).await
            };
            match catch_panic(step).await {
                Ok(ControlFlow::Continue(())) => {}
                Err(_) if !self.orders.is_closed() => Box::pin(self.recover_from_panic()).await,
                _ => return,
            }
        }
    }

    async fn handle(&mut self, input: Input) -> ControlFlow<()> {
        match input {
            Input::Order(order) => return self.obey(order).await,
            Input::Event(event, cause, reason) => return self.react(event, cause, &reason).await,
            Input::Fenced => return self.wait_for_lease().await,
            Input::RowUnsure => {
                if self.commit(self.copy_of_record()).await.is_err() {
                    self.sandbox.is_row_unsure.store(true, Ordering::SeqCst);
                }
            }
            Input::VmStopped => self.carry_on().await,
            Input::DiskUnsaved => self.try_saving_stopped_slot().await,
        }
        ControlFlow::Continue(())
    }

    pub async fn carry_on(&mut self) {
        if let Some(run) = &mut self.run {
            run.carry_on(&self.engine).await;
        }
    }

    /// A step was cut short, so its VM and its row are put back to what it last published.
    async fn recover_from_panic(&mut self) {
        tracing::error!("its task has panicked, and goes on from its last state");
        self.sandbox.is_moving.store(false, Ordering::SeqCst);
        self.sandbox.is_row_unsure.store(true, Ordering::SeqCst);
        self.run.take_if(|_| self.sandbox.record().paused.is_some());
        self.carry_on().await;
        if self.sandbox.live().is_none() {
            self.publish_vm();
        }
        // The same event may come again at once.
        self.retry_at = Instant::now() + RETRY_DELAY;
        sleep(REWRITE_DELAY).await;
    }

    async fn next(&mut self) -> Input {
        let record = self.sandbox.record();
        if self.run.is_none() && record.paused.is_none() {
            let reason = match (&self.engine.node, &self.stopped) {
                (Some(_), None) => "it was lost with the node that ran it",
                _ => "its VMM ended while the daemon was not running, as in a power cut",
            };
            return Input::Event(Event::Lost, "lost", reason.into());
        }
        let members = self.engine.node.as_ref().map(|node| &node.members);
        let has_arrived = decide(&record, Event::Arrival) == Move::Resume
            && members.is_none_or(|members| !members.is_draining());
        let is_row_unsure = self.sandbox.is_row_unsure.load(Ordering::SeqCst);
        let due = async {
            sleep_until(self.retry_at).await;
            let Some(deadline) = deadline(&record) else {
                return std::future::pending().await;
            };
            while let Ok(left) = Duration::try_from(Timestamp::now().duration_until(deadline)) {
                sleep(left.min(LONGEST_SLEEP)).await;
            }
        };
        let ready = async {
            self.engine.ready.cancelled().await;
            sleep_until(self.retry_at).await;
        };
        let is_due = self.retry_at <= Instant::now()
            && deadline(&record).is_some_and(|at| at <= Timestamp::now());
        self.timely_orders = is_due.then(|| self.timely_orders.unwrap_or(self.orders.len()));
        if let Some(count @ 1..) = &mut self.timely_orders
            && let Ok(order) = self.orders.try_recv()
        {
            *count -= 1;
            return Input::Order(order);
        }
        let browser = self.sandbox.live().map(|live| live.browser.clone());
        let watch = self.run.as_mut().zip(browser.as_ref());
        let watch = watch.map(|(run, browser)| Box::pin(run.watch(&self.engine, &record, browser)));
        tokio::select! {
            biased;
            Some(()) = OptionFuture::from(members.map(|it| Box::pin(it.lapsed()))) => Input::Fenced,
            Some(finding) = OptionFuture::from(watch) => match finding {
                Finding::Lost(cause, reason) => Input::Event(Event::Lost, cause, reason),
                Finding::Reboot => Input::Event(Event::Reboot, "reboot", "its guest rebooted".into()),
                Finding::Stopped => Input::VmStopped,
                Finding::OverlayFull => {
                    Input::Event(Event::OverlayFull, "overlay", "its overlay is full".into())
                }
                Finding::Idle => Input::Event(Event::Idle, "idle", "it was idle".into()),
            },
            () = async { if !is_due { due.await } } => match record.seems_paused() && deadline(&record) != Some(record.end_at) {
                true => {
                    let reason = "it was paused for longer than its retention";
                    Input::Event(Event::Deadline, "retention", reason.into())
                }
                false => Input::Event(Event::Deadline, "timeout", "its timeout passed".into()),
            },
            stop = self.engine.stopping() => {
                Input::Event(Event::Stop(stop), "shutdown", "the daemon was stopped".into())
            }
            Some(order) = self.orders.recv() => Input::Order(order),
            () = sleep_until(self.retry_at), if has_arrived => {
                Input::Event(Event::Arrival, "move", "it has come from another node".into())
            }
            () = sleep_until(self.save_at), if self.stopped.is_some() => Input::DiskUnsaved,
            () = Box::pin(ready), if decide(&record, Event::Ready) != Move::Stay => {
                Input::Event(Event::Ready, "start", "the daemon has started".into())
            }
            () = sleep(REWRITE_DELAY), if is_row_unsure => Input::RowUnsure,
        }
    }

    async fn react(&mut self, event: Event, cause: &'static str, reason: &str) -> ControlFlow<()> {
        let step = self.decide(event);
        // Nobody is there to be told no. One that has a seat in a browser is not paused for
        // idleness.
        if matches!(step, Move::Leave | Move::Pause(..) | Move::ReplaceVmm)
            && event != Event::Idle
            && let Err(error) = self.save_browser().await
        {
            tracing::warn!("its browser goes back to the state that was last saved: {error}");
        }
        let done = match step {
            Move::End => return self.end(cause, reason).await,
            Move::Leave => return self.leave(),
            Move::KeepDisk => return self.keep_disk(cause, reason).await,
            Move::Reboot => return self.reboot(reason).await,
            Move::ReplaceVmm => self.replace_vmm().await,
            Move::HoldTimeout => self.hold_timeout().await,
            Move::ReleaseTimeout => self.release_timeout().await,
            Move::Pause(keep, cause) => self.pause_unasked(keep, cause).await,
            Move::Own(keep) => self.own(keep).await,
            Move::Resume => {
                self.retry_at = Instant::now() + self.arrive().await;
                Ok(())
            }
            Move::Stay | Move::Refuse | Move::HandOver => Ok(()),
        };
        if let Err(error) = done {
            tracing::error!("it stays as it is although {reason}: {error}");
            if matches!(event, Event::Deadline | Event::Ready) {
                self.retry_at = Instant::now() + RETRY_DELAY;
            }
        }
        if let Event::Stop(_) = event { self.leave() } else { ControlFlow::Continue(()) }
    }

    /// The caller may have gone, so no reply has to arrive.
    async fn obey(&mut self, order: Order) -> ControlFlow<()> {
        match order {
            Order::Kill(reply) => {
                debug_assert_eq!(self.decide(Event::Kill), Move::End);
                return self.kill(reply).await;
            }
            Order::MoveTo(node, reply) => return self.move_to(&node, reply).await,
            Order::Change(change, reply) => drop(reply.send(self.change(change).await)),
            Order::Pause(keep, reply) => drop(reply.send(self.pause_as_asked(keep).await)),
            Order::Connect(connect, reply) => drop(reply.send(self.connect(connect).await)),
            Order::Reach(reply) if reply.is_closed() => {}
            Order::Reach(reply) => drop(reply.send(self.reach().await)),
            Order::Checkpoint(keep, reply) => drop(reply.send(self.checkpoint(keep).await)),
            Order::RollBack(saved, keep, reply) => {
                drop(reply.send(self.roll_back(saved, keep).await))
            }
            Order::Nothing(reply) => drop(reply.send(Ok(()))),
        }
        ControlFlow::Continue(())
    }

    pub fn decide(&self, event: Event) -> Move {
        decide(&self.sandbox.record(), event)
    }

    async fn change(&mut self, change: Change) -> Result<(), Error> {
        if let Change::EndAt(_) | Change::EndNoSoonerThan(_) = change {
            match self.decide(Event::SetTimeout) {
                Move::Refuse => return Err(self.is_paused().await),
                Move::Resume => self.resume(Keep::Memory, 0).await?,
                _ => {}
            }
        }
        let (mut record, mut new_rules) = (self.copy_of_record(), None);
        match change {
            Change::EndAt(time) => record.end_at = time,
            Change::EndNoSoonerThan(time) => record.end_at = record.end_at.max(time),
            Change::Retention(seconds) => record.lifecycle.retention_seconds = seconds,
            Change::OwnBrowser(is_own) => record.lifecycle.own_browser = is_own,
            Change::Egress(Network { allow_internet_access, allow_out, deny_out, .. }) => {
                record.network =
                    Network { allow_internet_access, allow_out, deny_out, ..record.network };
                new_rules = Some(rules(&record.network)?);
            }
        }
        self.commit(record).await?;
        if let Some(live) = self.sandbox.live() {
            live.browser.desk().want_own(self.sandbox.record().lifecycle.own_browser);
        }
        if let (Some(rules), Some(run)) = (new_rules, &mut self.run)
            && let Some(egress) = &mut run.egress
            && let Err(error) = egress.update(&rules).await
        {
            // The old rules go with the attachment, and the next one has the new.
            tracing::warn!("updating the egress rules: {error}");
            run.egress = None;
        }
        Ok(())
    }

    async fn pause_as_asked(&mut self, keep: Keep) -> Result<(), Error> {
        let (step, record) = (self.decide(Event::Pause(keep)), self.sandbox.record());
        match step {
            Move::Pause(keep, cause) => {
                self.engine.check_quota(&record.team).await?;
                self.engine.admission.check_disk()?;
                self.save_browser().await?;
                self.pause(What::Settled(keep, ASKED_TIMEOUT), cause, None).await
            }
            Move::Own(keep) => self.own(keep).await,
            _ => Err(Error::Conflict(format!("sandbox {} is already paused", record.id))),
        }
    }

    async fn connect(&mut self, connect: Connect) -> Result<bool, Error> {
        let Connect { timeout_seconds, own_timeout, keep } = connect;
        let seemed_paused = self.sandbox.record().seems_paused();
        if self.decide(Event::Connect) == Move::Resume {
            let seconds = timeout_seconds.max(if own_timeout { self.woken_seconds() } else { 0 });
            let keep = if seemed_paused { keep } else { Keep::Memory };
            match self.resume(keep, seconds).await {
                Err(gone @ Error::Gone(_)) => {
                    self.go_back_to_durable(gone).await?;
                    self.resume(keep, seconds).await?;
                }
                other => other?,
            }
        }
        if !seemed_paused {
            self.change(Change::EndNoSoonerThan(self.engine.deadline(timeout_seconds)?)).await?;
        }
        Ok(seemed_paused)
    }

    async fn reach(&mut self) -> Result<Arc<Live>, Error> {
        if self.decide(Event::Traffic) == Move::Resume {
            self.resume(Keep::Memory, self.woken_seconds()).await?;
        }
        match self.sandbox.live() {
            Some(live) => Ok(live),
            None => Err(self.is_paused().await),
        }
    }

    async fn checkpoint(&mut self, keep: Keep) -> Result<Saved, Error> {
        let record = self.sandbox.record();
        if let Some(paused) = record.paused.as_ref().filter(|paused| paused.keep != keep) {
            if record.seems_paused() {
                let has = if paused.keep == Keep::Disk { "without" } else { "with" };
                return Err(Error::Conflict(format!(
                    "sandbox {} was paused {has} its memory; connect to it first",
                    record.id
                )));
            }
            self.resume(Keep::Memory, 0).await?;
        }
        self.save_browser().await?;
        match &mut self.run {
            Some(run) => {
                run.save(
                    &self.engine,
                    &self.sandbox.record(),
                    What::Settled(keep, ASKED_TIMEOUT),
                    Then::RunOn,
                )
                .await
            }
            None => self.saved(Need::Readable).await,
        }
    }

    /// Puts the browser's state on the guest's disk, where a snapshot gets it.
    pub async fn save_browser(&self) -> Result<(), Error> {
        let Some(browser) = self.sandbox.live().map(|live| live.browser.clone()) else {
            return Ok(());
        };
        // Not a conflict, which E2B's clients would take for a sandbox that is paused already.
        match timeout(ASKED_TIMEOUT, browser.desk().save()).await {
            Ok(saved) => saved.map_err(|error| Error::Busy(error.to_string())),
            Err(_) => {
                Err(Error::Busy(format!("the browser's state was not saved in {ASKED_TIMEOUT:?}")))
            }
        }
    }

    /// How long a paused sandbox runs when whatever resumes it names no timeout. One that the
    /// daemon paused gets what it had left.
    pub fn woken_seconds(&self) -> u32 {
        let record = self.sandbox.record();
        if record.paused.as_ref().is_some_and(|paused| paused.cause == Cause::Shutdown) {
            return 0;
        }
        let seconds = record.lifecycle.timeout_seconds.max(LEAST_WOKEN_SECONDS);
        seconds.min(self.engine.settings.limits.max_timeout_seconds)
    }

    pub fn copy_of_record(&self) -> SandboxRecord {
        SandboxRecord::clone(&self.sandbox.record())
    }

    pub async fn commit(&self, record: SandboxRecord) -> Result<(), Error> {
        self.sandbox.write_row(&self.engine.store, &record).await.context("saving the change")?;
        *self.sandbox.record.write() = Arc::new(record);
        Ok(())
    }

    pub fn publish_vm(&self) {
        let record = self.sandbox.record();
        *self.sandbox.live.write() =
            self.run.as_ref().map(|run| Arc::new(Live::new(&self.engine, &run.machine, &record)));
    }

    /// Whoever has queued an order learns that it came too late.
    pub fn refuse_orders(&mut self) {
        self.orders.close();
        while self.orders.try_recv().is_ok() {}
    }

    async fn is_paused(&self) -> Error {
        Error::NotFound(self.engine.explain_missing(None, &self.sandbox.record().id).await)
    }
}
