//! The task that owns a sandbox.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use jiff::Timestamp;
use sandboxd_net::egress::Attachment;
use sandboxd_runtime::Vm;
use sandboxd_store::{Network, SandboxRecord};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::{Order, Sandbox, rules};
use crate::admission::Reservation;
use crate::guest::Http;
use crate::machine::Machine;
use crate::{Engine, Error, Stop};

const ORDER_QUEUE: usize = 16;
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// A timeout is a time of day, and the host's clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const RECORD_RETRY_DELAY: Duration = Duration::from_secs(2);
const REATTACH_DELAY: Duration = Duration::from_millis(500);

type Reply = oneshot::Sender<Result<(), Error>>;

enum Ending {
    Killed(Reply),
    TimedOut,
    Exited(String),
    Hung(String),
    Stopping(Stop),
}

struct Task {
    engine: Arc<Engine>,
    sandbox: Arc<Sandbox>,
    orders: mpsc::Receiver<(Order, Reply)>,
    /// None while the egress process is being replaced. The guest has no way out then.
    egress: Option<Attachment>,
}

/// Starts the task for a sandbox whose row is in the database, and lists the sandbox as running.
pub(crate) fn supervise(
    engine: &Arc<Engine>,
    record: SandboxRecord,
    machine: Machine,
    egress: Option<Attachment>,
    reservation: Reservation,
) -> Arc<Sandbox> {
    let span = tracing::info_span!(parent: None, "sandbox", id = record.id);
    let (sender, orders) = mpsc::channel(ORDER_QUEUE);
    let sandbox = Arc::new(Sandbox {
        http: Http::new(machine.link.clone(), !record.network.hide_localhost_ports),
        link: machine.link.clone(),
        pid: machine.vm.jailed.pid(),
        record: Arc::new(record).into(),
        orders: sender,
    });
    let mut task = Task { engine: engine.clone(), sandbox: sandbox.clone(), orders, egress };
    engine.running.write().insert(sandbox.record().id.clone(), sandbox.clone());
    let life = async move {
        let ending = task.serve(&machine.vm).await;
        task.end(ending, machine, reservation).await;
    };
    engine.tasks.spawn(life.instrument(span));
    sandbox
}

impl Task {
    async fn serve(&mut self, vm: &Vm) -> Ending {
        let patience = Duration::from_secs(self.engine.settings.limits.hung_seconds.get().into());
        let mut hung = std::pin::pin!(until_hung(vm, patience));
        loop {
            let Ok(left) =
                Duration::try_from(Timestamp::now().duration_until(self.sandbox.record().end_at))
            else {
                return Ending::TimedOut;
            };
            tokio::select! {
                biased;
                fate = vm.jailed.exited() => return Ending::Exited(fate),
                stop = self.engine.stopping() => return Ending::Stopping(stop),
                Some((order, reply)) = self.orders.recv() => match order {
                    Order::Kill => return Ending::Killed(reply),
                    order => drop(reply.send(self.change(order).await)),
                },
                () = sleep(left.min(LONGEST_SLEEP)) => {}
                how = &mut hung => return Ending::Hung(how),
                Some(()) = OptionFuture::from(self.egress.as_ref().map(Attachment::lost)) => self.egress = None,
                () = sleep(REATTACH_DELAY), if self.egress.is_none() => self.attach(vm).await,
            }
        }
    }

    async fn change(&mut self, order: Order) -> Result<(), Error> {
        let mut record = SandboxRecord::clone(&self.sandbox.record());
        let mut new_rules = None;
        match order {
            Order::EndAt(time) => record.end_at = time,
            Order::EndNoSoonerThan(time) => record.end_at = record.end_at.max(time),
            Order::SetEgress(Network { allow_internet_access, allow_out, deny_out, .. }) => {
                record.network =
                    Network { allow_internet_access, allow_out, deny_out, ..record.network };
                new_rules = Some(rules(&record.network)?);
            }
            Order::Kill => unreachable!("a kill ends the loop"),
        }
        self.engine.store.update_sandbox(&record).await.context("saving the change")?;
        *self.sandbox.record.write() = Arc::new(record);
        if let (Some(rules), Some(egress)) = (new_rules, &self.egress)
            && let Err(error) = egress.update(&rules).await
        {
            // The old rules go with the attachment, and the next one has the new.
            tracing::warn!("updating the egress rules: {error}");
            self.egress = None;
        }
        Ok(())
    }

    async fn attach(&mut self, vm: &Vm) {
        if let Ok(rules) = rules(&self.sandbox.record().network) {
            self.egress = self.engine.attach(vm.jailed.namespace(), &rules).await;
        }
    }

    async fn end(mut self, ending: Ending, machine: Machine, reservation: Reservation) {
        let (cause, reason) = match &ending {
            Ending::Stopping(Stop::KeepSandboxes) => return machine.vm.jailed.abandon(),
            Ending::Stopping(Stop::KillSandboxes) => ("shutdown", "the daemon was stopped".into()),
            Ending::Killed(_) => ("kill", "it was killed".into()),
            Ending::TimedOut => ("timeout", "its timeout passed".into()),
            Ending::Exited(fate) => ("crash", format!("its VMM {fate}{}", machine.vm.last_words())),
            Ending::Hung(how) => ("hang", format!("its VMM {how}{}", machine.vm.last_words())),
        };
        // The row goes first, so that whoever misses the sandbox finds the reason. A client whose
        // stream breaks asks at once, so the link goes last.
        let id = &self.sandbox.record().id;
        let mut recorded = self.engine.store.end_sandbox(id, &reason).await;
        self.engine.running.write().remove(id);
        self.egress = None;
        // Whoever has queued an order learns that it came too late.
        drop(self.orders);
        drop((machine, reservation));

        self.engine.metrics.ended(cause);
        match ending {
            Ending::Exited(_) | Ending::Hung(_) => tracing::warn!(cause, "ended: {reason}"),
            _ => tracing::info!(cause, "ended: {reason}"),
        }
        if let Ending::Killed(reply) = ending {
            let _ = reply.send(Ok(()));
        }
        // On a full disk, cleaning this very slot may be what makes room.
        while let Err(error) = recorded {
            tracing::error!("recording the end: {error:#}");
            if timeout(RECORD_RETRY_DELAY, self.engine.stopping()).await.is_ok() {
                return;
            }
            recorded = self.engine.store.end_sandbox(id, &reason).await;
        }
    }
}

/// A question that fails doesn't count: that may be our own fault, as when descriptors run out.
async fn until_hung(vm: &Vm, patience: Duration) -> String {
    loop {
        sleep(PING_INTERVAL.min(patience)).await;
        match timeout(patience, vm.is_running()).await {
            Ok(Ok(true)) => {}
            Ok(Ok(false)) => return "has stopped the VM".into(),
            Ok(Err(error)) => tracing::warn!("pinging the VMM: {error:#}"),
            Err(_) => return format!("did not answer for {patience:?}"),
        }
    }
}
