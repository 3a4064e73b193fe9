//! One run of a sandbox, from a start of its VM to the end of that VM, and the watch on it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use guest_protocol::Shutdown;
use sandboxd_jail::{Activity, StoppedSlot};
use sandboxd_net::egress::Attachment;
use sandboxd_store::SandboxRecord;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Browser, rules};
use crate::Engine;
use crate::machine::Machine;

const PING_INTERVAL: Duration = Duration::from_secs(10);
const REATTACH_DELAY: Duration = Duration::from_millis(500);
/// No guest's overlay grows faster.
const MAX_WRITTEN_BYTES_PER_MILLI: u64 = 2 << 20;
const LEAST_OVERLAY_INTERVAL: Duration = Duration::from_millis(250);
/// A guest is idle while it uses less than this part of a core.
const IDLE_SHARE: u32 = 20;

/// Its fields are dropped in this order: the egress sockets must go before the slot does.
#[derive(Debug)]
pub struct Run {
    /// None while the egress process is being replaced. The guest has no way out then.
    pub egress: Option<Attachment>,
    pub machine: Machine,
    /// The last snapshot that was taken of it, which may be gone.
    pub checkpoint: Option<String>,
    /// Since when a snapshot may have left it stopped.
    stopped_at: Option<Instant>,
    /// Whether its commands may still be frozen, since its agent has not answered.
    may_be_frozen: bool,
    measure_overlay_at: Instant,
    detached_at: Instant,
    answered_at: Instant,
    asked_at: Option<Instant>,
    looked: (Instant, Option<Activity>),
    busy_at: Instant,
}

pub enum Finding {
    /// The cause for the metrics, and the reason.
    Lost(&'static str, String),
    Reboot,
    /// It may be stopped, and [`Run::carry_on`] is due.
    Stopped,
    OverlayFull,
    Idle,
}

impl Run {
    pub fn new(machine: Machine, egress: Option<Attachment>) -> Self {
        let now = Instant::now();
        Self {
            egress,
            machine,
            checkpoint: None,
            stopped_at: None,
            may_be_frozen: false,
            measure_overlay_at: now + LEAST_OVERLAY_INTERVAL,
            detached_at: now,
            answered_at: now,
            asked_at: None,
            looked: (now, None),
            busy_at: now,
        }
    }

    pub fn adopted(self) -> Self {
        Self { stopped_at: Some(Instant::now()), ..self }
    }

    pub fn may_be_stopped(&self) -> bool {
        self.stopped_at.is_some()
    }

    /// Lets it run on after a snapshot. If that fails, the watch sees to it.
    pub async fn carry_on(&mut self, engine: &Engine) {
        match engine.cloner.in_time(self.machine.carry_on()).await {
            Ok(has_answered) => (self.stopped_at, self.may_be_frozen) = (None, !has_answered),
            Err(error) => {
                tracing::warn!("letting the VM run on: {error:#}");
                self.stopped_at.get_or_insert_with(Instant::now);
            }
        }
        (self.answered_at, self.asked_at) = (Instant::now(), None);
    }

    /// After its overlay could not be replaced, so that its task gets to do other things.
    pub fn postpone_overlay_check(&mut self) {
        self.measure_overlay_at = Instant::now() + PING_INTERVAL;
    }

    /// Kills the VM, and keeps its disk.
    pub async fn stop(self) -> StoppedSlot {
        drop(self.egress);
        self.machine.stop().await
    }

    /// Looks after the VM until there is something to decide. It may be cancelled at any time.
    pub async fn watch(
        &mut self,
        engine: &Engine,
        record: &SandboxRecord,
        browser: &Arc<Browser>,
    ) -> Finding {
        let seconds = |seconds: std::num::NonZeroU32| Duration::from_secs(seconds.get().into());
        let (time_limit, idle) = (
            seconds(engine.settings.limits.hung_seconds),
            engine.settings.pause.idle_seconds.map(seconds),
        );
        loop {
            let (vm, is_detached) = (&self.machine.vm, self.egress.is_none());
            let ping = async {
                sleep_until(self.answered_at + PING_INTERVAL.min(time_limit)).await;
                if self.may_be_frozen && self.stopped_at.is_none() {
                    self.may_be_frozen = self.machine.wake().await.is_err();
                }
                // An order may have cut the last question short, and taken long itself.
                let late = *self.asked_at.get_or_insert_with(Instant::now) + time_limit;
                timeout_at(
                    late.max(Instant::now() + PING_INTERVAL.min(time_limit)),
                    vm.is_running(),
                )
                .await
            };
            let lost = |cause, how| match vm.shutdown() {
                Some(Shutdown::Reboot) => Finding::Reboot,
                Some(_) => Finding::Lost("poweroff", "its guest powered off".into()),
                None if vm.has_panicked() => {
                    Finding::Lost("crash", format!("its guest's kernel panicked{}", vm.log_tail()))
                }
                None => Finding::Lost(cause, format!("its VMM {how}{}", vm.log_tail())),
            };
            let caller = OptionFuture::from(self.egress.as_mut().map(Attachment::next_caller));
            let look = OptionFuture::from(idle.map(|idle| sleep_until(self.looked.0 + idle / 4)));
            tokio::select! {
                biased;
                fate = vm.jailed.exited() => return lost("crash", fate.to_string()),
                answer = ping => {
                    match (answer, self.stopped_at) {
                        (Ok(_), Some(since)) if since.elapsed() < time_limit => return Finding::Stopped,
                        (Ok(_), Some(_)) => return lost("hang", "could not resume the VM".into()),
                        (Ok(Ok(true)), _) if vm.shutdown() != Some(Shutdown::Halt) => {}
                        (Ok(Ok(_)), _) => return lost("hang", "has stopped the VM".into()),
                        // That may be our own fault, as when descriptors run out.
                        (Ok(Err(error)), _) => tracing::warn!("pinging the VMM: {error:#}"),
                        (Err(_), _) => return lost("hang", format!("did not answer for {time_limit:?}")),
                    }
                    (self.answered_at, self.asked_at) = (Instant::now(), None);
                }
                Some(caller) = caller => match caller {
                    Some(socket) => browser.take_caller(socket),
                    None => (self.egress, self.detached_at) = (None, Instant::now()),
                },
                () = sleep_until(self.detached_at + REATTACH_DELAY), if is_detached => {
                    if let Ok(rules) = rules(&record.network) {
                        self.egress = engine.attach(vm.jailed.namespace(), &rules).await;
                    }
                    self.detached_at = Instant::now();
                }
                () = sleep_until(self.measure_overlay_at) => {
                    let room = vm.overlay_room(u64::from(record.disk_mib) << 20).unwrap_or(u64::MAX);
                    let safe_for = Duration::from_millis(room / MAX_WRITTEN_BYTES_PER_MILLI);
                    if room == 0 {
                        return Finding::OverlayFull;
                    }
                    self.measure_overlay_at =
                        Instant::now() + safe_for.clamp(LEAST_OVERLAY_INTERVAL, PING_INTERVAL);
                }
                Some(()) = look => {
                    if !self.has_been_quiet() {
                        self.busy_at = Instant::now();
                    } else if idle.is_some_and(|idle| self.busy_at.elapsed() >= idle) {
                        self.busy_at = Instant::now();
                        return Finding::Idle;
                    }
                }
            }
        }
    }

    /// Since the last look. A command that is being waited for, or a call to a model, holds a
    /// connection open, and so doesn't count as quiet.
    pub fn has_been_quiet(&mut self) -> bool {
        let look = (Instant::now(), self.machine.vm.jailed.activity().ok());
        let ((then, Some(before)), (_, Some(now))) =
            (std::mem::replace(&mut self.looked, look), look)
        else {
            return false;
        };
        // The kernel counts CPU time in hundredths of a second.
        let allowed = then.elapsed() / IDLE_SHARE + Duration::from_millis(20);
        !now.has_connections
            && now.packets == before.packets
            && now.cpu.saturating_sub(before.cpu) <= allowed
    }
}
