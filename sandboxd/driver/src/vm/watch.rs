//! Watches a running VM: finds that it is dead, hung or idle, or that its overlay is too large, and
//! keeps its egress connected.

use std::time::Duration;

use futures_util::future::OptionFuture;
use guest_protocol::Shutdown;
use sandboxd_common::seconds;
use sandboxd_jail::Activity;
use sandboxd_machine::RunState;
use sandboxd_net::egress::Attachment;
use sandboxd_runtime::Vm;
use sandboxd_sandbox::Observation;
use sandboxd_store::SandboxRecord;
use tokio::time::{Instant, sleep_until};

use super::RunningVm;

const PING_INTERVAL: Duration = Duration::from_secs(10);
const REATTACH_DELAY: Duration = Duration::from_millis(500);
/// No guest's overlay grows faster.
const MAX_WRITTEN_BYTES_PER_MILLI: u64 = 2 << 20;
const LEAST_OVERLAY_INTERVAL: Duration = Duration::from_millis(250);
/// Each checkpoint reads the whole overlay, so a quiet guest with a history gets a new one when
/// its own has grown this large.
const LARGE_OVERLAY_BYTES: u64 = 32 << 20;
const LARGE_OVERLAY_INTERVAL: Duration = Duration::from_millis(500);
const LARGE_OVERLAY_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A guest is idle while it uses less than one part in this many of a core.
const IDLE_SHARE: u32 = 20;

/// The timers of the watch. They are kept here because any request cancels the watch itself.
#[derive(Debug)]
pub struct Watch {
    pub must_unpause: bool,
    /// When the first attempt to unpause it failed.
    pub paused_since: Option<Instant>,
    /// Whether its commands may still be frozen, because its agent has not answered.
    pub may_be_frozen: bool,
    /// When the VMM last answered a ping, and when it got the one that it has yet to answer.
    pub answered_at: Instant,
    pub asked_at: Option<Instant>,
    /// None after the overlay was reported as full.
    measure_overlay_at: Option<Instant>,
    report_large_overlay_at: Instant,
    egress_lost_at: Instant,
    last_activity: (Instant, Option<Activity>),
    busy_at: Instant,
}

impl Watch {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            must_unpause: false,
            paused_since: None,
            may_be_frozen: false,
            answered_at: now,
            asked_at: None,
            measure_overlay_at: Some(now + LEAST_OVERLAY_INTERVAL),
            report_large_overlay_at: now,
            egress_lost_at: now,
            last_activity: (now, None),
            busy_at: now,
        }
    }
}

impl RunningVm {
    pub(super) async fn next_observation(&mut self, record: &SandboxRecord) -> Observation {
        let (hung_after, idle_after) =
            (seconds(self.host.admission.limits.hung_seconds), self.host.idle_after);
        let ping_interval = PING_INTERVAL.min(hung_after);
        let vm = &self.machine.vm;
        let is_large =
            record.spec.history && !vm.is_container() && vm.disk().bytes() >= LARGE_OVERLAY_BYTES;
        loop {
            let (machine, watch) = (&self.machine, &mut self.watch);
            let (vm, has_egress) = (&machine.vm, self.egress.is_some());
            // If a full overlay could not be replaced, the task gets time to do other things.
            let measure_overlay_at =
                *watch.measure_overlay_at.get_or_insert_with(|| Instant::now() + PING_INTERVAL);
            let reattach_at = watch.egress_lost_at + REATTACH_DELAY;
            let check_activity_at = idle_after.map(|idle| watch.last_activity.0 + idle / 4);
            let report_at =
                watch.report_large_overlay_at.max(watch.last_activity.0 + LARGE_OVERLAY_INTERVAL);
            let must_unpause = watch.must_unpause;
            let ping = async {
                sleep_until(watch.answered_at + ping_interval).await;
                if machine.link.run_state() != RunState::Awake {
                    watch.asked_at = None;
                    machine.link.awake().await;
                    // It had no chance to resume while it was frozen.
                    watch.paused_since = watch.paused_since.map(|_| Instant::now());
                } else if watch.may_be_frozen && watch.paused_since.is_none() {
                    watch.may_be_frozen = machine.wake().await.is_err();
                }
                // A request may have cut the last ping short, and taken long itself.
                let late = *watch.asked_at.get_or_insert_with(Instant::now) + hung_after;
                let ask = async {
                    if vm.is_running().await? {
                        return Ok(true);
                    }
                    let was_waiting = vm.retry_writes().await?;
                    if was_waiting {
                        // Its clock has stood still, and waking its agent sets that.
                        watch.may_be_frozen = true;
                        self.governed.note_disk_full();
                    }
                    anyhow::Ok(was_waiting)
                };
                machine
                    .link
                    .timeout((late - Instant::now()).max(ping_interval), ask)
                    .await
                    .ok_or(())
            };
            let caller =
                OptionFuture::from(self.egress.as_mut().map(Attachment::next_browser_connection));
            tokio::select! {
                biased;
                how = vm.jailed.exited() => return explain_loss(vm, "crash", &how),
                () = machine.link.awake(), if must_unpause => return Observation::MayBePaused,
                answer = ping => {
                    let hang = |how: &str| explain_loss(vm, "hang", how);
                    match (answer, watch.paused_since) {
                        (Ok(_), Some(since)) if since.elapsed() < hung_after => {
                            return Observation::MayBePaused;
                        }
                        (Ok(_), Some(_)) => return hang("could not resume the VM"),
                        (Ok(Ok(true)), _) if vm.shutdown() != Some(Shutdown::Halt) => {}
                        (Ok(Ok(_)), _) => return hang("has stopped the VM"),
                        // That may be our own fault, as when descriptors run out.
                        (Ok(Err(error)), _) => tracing::warn!("pinging the VMM: {error:#}"),
                        (Err(_), _) => return hang(&format!("did not answer for {hung_after:?}")),
                    }
                    (watch.answered_at, watch.asked_at) = (Instant::now(), None);
                }
                Some(caller) = caller => match caller {
                    Some(socket) => self.guest.browser.accept_from_guest(socket),
                    None => (self.egress, watch.egress_lost_at) = (None, Instant::now()),
                },
                () = sleep_until(reattach_at), if !has_egress => {
                    self.egress = self.host.networks.attach(record, vm.jailed.namespace()).await;
                    watch.egress_lost_at = Instant::now();
                }
                () = sleep_until(measure_overlay_at) => {
                    watch.measure_overlay_at = next_overlay_check(vm, record);
                    if watch.measure_overlay_at.is_none() {
                        return Observation::OverlayFull;
                    }
                }
                () = sleep_until(report_at), if is_large => {
                    // A new VMM would wake a guest that sleeps.
                    let is_awake = self.machine.link.run_state() == RunState::Awake;
                    if !self.has_been_quiet() {
                        self.watch.busy_at = Instant::now();
                    } else {
                        self.watch.report_large_overlay_at = Instant::now() + LARGE_OVERLAY_RETRY_DELAY;
                        if is_awake {
                            return Observation::OverlayLarge;
                        }
                    }
                }
                Some(()) = OptionFuture::from(check_activity_at.map(sleep_until)) => {
                    if !self.has_been_quiet() {
                        self.watch.busy_at = Instant::now();
                    } else if idle_after.is_some_and(|idle| self.watch.busy_at.elapsed() >= idle) {
                        self.watch.busy_at = Instant::now();
                        return Observation::Idle;
                    }
                }
            }
        }
    }

    /// Whether the guest has done nothing since the last call. A command that is being waited for,
    /// or a call to a model, holds a connection open, and so doesn't count as quiet.
    pub(super) fn has_been_quiet(&mut self) -> bool {
        let latest = (Instant::now(), self.machine.vm.jailed.activity().ok());
        let ((then, Some(before)), (_, Some(now))) =
            (std::mem::replace(&mut self.watch.last_activity, latest), latest)
        else {
            return false;
        };
        // The kernel counts CPU time in hundredths of a second.
        let allowed = then.elapsed() / IDLE_SHARE + Duration::from_millis(20);
        now.connections <= self.mounts.connections()
            && now.packets == before.packets
            && now.cpu.saturating_sub(before.cpu) <= allowed
    }
}

/// The time before which the overlay can't fill up, or none if it is full.
fn next_overlay_check(vm: &Vm, record: &SandboxRecord) -> Option<Instant> {
    let room = vm.overlay_room(u64::from(record.disk_mib) << 20).unwrap_or(u64::MAX);
    let safe_for = Duration::from_millis(room / MAX_WRITTEN_BYTES_PER_MILLI);
    (room > 0).then(|| Instant::now() + safe_for.clamp(LEAST_OVERLAY_INTERVAL, PING_INTERVAL))
}

/// What the guest's console shows takes precedence over `how` its VMM ended.
fn explain_loss(vm: &Vm, cause: &'static str, how: &str) -> Observation {
    match vm.shutdown() {
        Some(Shutdown::Reboot) => Observation::Rebooted,
        Some(_) => Observation::Lost("poweroff", "its guest powered off".into()),
        None if vm.has_panicked() => {
            Observation::Lost("crash", format!("its guest's kernel panicked{}", vm.log_tail()))
        }
        None => Observation::Lost(cause, format!("its VMM {how}{}", vm.log_tail())),
    }
}
