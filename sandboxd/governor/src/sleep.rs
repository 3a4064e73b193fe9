//! The task that puts one jail to sleep and wakes it.

use std::future::pending;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::OptionFuture;
use sandboxd_common::{Metrics, crash_point};
use sandboxd_jail::inside;
use sandboxd_machine::Link;
use sandboxd_net::TrafficWatch;
use sandboxd_snapshot::files;
use sandboxd_swap::{Job, Mode, Outcome, SWAPPER_COMMAND, SwapFile, swap_in};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, sleep_until};

use crate::member::{Member, Phase};
use crate::memory::{Reason, Step};

/// A guest doesn't sleep if it must run again sooner.
const LEAST_SLEEP: Duration = Duration::from_millis(800);
/// The kernel doesn't list a few timeouts, such as a socket's own. They are late by at most this.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);
/// When memory is short, a guest that only has timers to serve is this late with them.
const TIMER_SLACK: Duration = Duration::from_secs(5);
/// A guest is woken ahead of its timer by a second for each so many bytes.
const BYTES_PER_SECOND: u64 = 400 << 20;
/// After a guest turns out not to be idle, it is left alone for a time that doubles up to the last.
const FIRST_DELAY: Duration = Duration::from_millis(500);
const LAST_DELAY: Duration = Duration::from_secs(4);
const FAILURE_DELAY: Duration = Duration::from_secs(10);
/// More than a jail can grow while its swapper starts.
const GROWTH_BYTES: u64 = 512 << 20;
/// A guest is asked for its free pages when it has grown by this much.
pub const TRIM_BYTES: u64 = 32 << 20;
const SWAP_IN_ATTEMPTS: u32 = 10;

#[derive(Debug)]
pub enum SwapPlace {
    /// A slot's file, which the next daemon would find.
    File(PathBuf),
    Folder(PathBuf),
}

#[derive(Debug)]
pub struct Sleeper {
    member: Arc<Member>,
    metrics: Arc<Metrics>,
    place: SwapPlace,
    file: Option<Arc<SwapFile>>,
    delay: Duration,
    /// What it held when it was last trimmed or woken.
    trimmed_bytes: u64,
}

/// What a jail that has left waits for. A packet or a pin always counts as [`Reason::Woken`].
#[derive(Debug, Default)]
struct Alarm {
    traffic: Option<TrafficWatch>,
    time: Option<(Instant, Reason)>,
}

impl Alarm {
    /// After its time has come, it can still ring for a packet.
    async fn ring(&mut self, member: &Member) -> Reason {
        let Self { traffic, time } = self;
        let is_set = traffic.is_some() || time.is_some();
        let packet = OptionFuture::from(traffic.as_ref().map(TrafficWatch::next));
        let due = OptionFuture::from(time.map(|(at, _)| sleep_until(at.into())));
        let reason = tokio::select! {
            biased;
            () = member.wait_until(|state| state.pins > 0), if is_set => Reason::Woken,
            Some(()) = packet => Reason::Woken,
            Some(()) = due => time.take().map_or(Reason::Woken, |(_, reason)| reason),
            else => pending().await,
        };
        if reason == Reason::Woken {
            *self = Self::default();
        }
        reason
    }
}

impl Sleeper {
    pub fn new(member: Arc<Member>, metrics: Arc<Metrics>, place: SwapPlace) -> Self {
        Self { member, metrics, place, file: None, delay: FIRST_DELAY, trimmed_bytes: 0 }
    }

    /// Ends with the jail, but never while a swapper runs, since the jail could then be reused.
    pub async fn run(mut self) {
        let member = self.member.clone();
        let mut alarm = Alarm::default();
        loop {
            let is_ordered = |phase| {
                matches!(phase, Phase::Leaving { .. } | Phase::Arriving { .. } | Phase::Gone)
            };
            tokio::select! {
                () = member.jail.exited() => break,
                () = member.wait_until(|state| is_ordered(state.phase)) => {}
                reason = alarm.ring(&member) => {
                    member.update(|state| {
                        if matches!(state.phase, Phase::Asleep | Phase::Waiting { .. }) {
                            state.phase = Phase::Waiting { since: Instant::now(), reason };
                        }
                    });
                    member.monitor.unpark();
                    continue;
                }
            }
            alarm = Alarm::default();
            match member.state().phase {
                Phase::Leaving { step, awake_since } => alarm = self.leave(step, awake_since).await,
                Phase::Arriving { since, reason } => {
                    // An adopted jail comes this way even if it never slept.
                    let has_slept = member.state().swapped_bytes > 0;
                    self.arrive(None).await;
                    if has_slept {
                        let (cause, took) =
                            (if reason == Reason::Turn { "turn" } else { "idle" }, since.elapsed());
                        self.metrics.governor.woke(cause, took);
                        member.guest.iter().for_each(|it| *it.link.last_wake.lock() = Some(took));
                    }
                    self.clear_file().await;
                }
                _ => break,
            }
            member.monitor.unpark();
        }
        member.update(|state| state.phase = Phase::Gone);
        member.monitor.unpark();
        let file = self.file.take();
        spawn_blocking(move || drop(file));
    }

    async fn leave(&mut self, step: Step, awake_since: Instant) -> Alarm {
        let left = match step {
            Step::Sleep => self.sleep_if_idle().await,
            Step::SleepPastTimers | Step::Yield => self.leave_now(step == Step::Yield).await,
            Step::Trim | Step::Admit => self.trim().await.map(|()| None),
        };
        let (now, member) = (Instant::now(), self.member.clone());
        match left {
            Ok(Some(alarm)) => {
                self.delay = FIRST_DELAY;
                self.metrics.governor.slept(if step == Step::Yield { "turn" } else { "idle" });
                member.update(|state| state.phase = Phase::Asleep);
                return alarm;
            }
            Ok(None) if step == Step::Trim => {}
            Ok(None) => {
                member.update(|state| state.retry_idle_at = now + self.delay);
                self.delay = LAST_DELAY.min(self.delay * 2);
            }
            Err(error) => {
                // It is no failure if the jail has just been killed.
                tokio::select! {
                    () = member.jail.exited() => {}
                    () = sleep(Duration::from_millis(50)) => tracing::warn!("it keeps its memory: {error:#}"),
                }
                member.update(|state| state.retry_any_at = now + FAILURE_DELAY);
            }
        }
        self.arrive(Some(awake_since)).await;
        self.clear_file().await;
        Alarm::default()
    }

    async fn sleep_if_idle(&mut self) -> Result<Option<Alarm>> {
        let member = self.member.clone();
        let link = &member.guest.as_ref().context("only a guest can be idle")?.link;
        // From before the guest is asked, so that no packet can set a timer unnoticed.
        let mut traffic = link.namespace().watch_traffic().context("watching for packets")?;
        let (mut mode, mut timer) = (Mode::IdleContainer(LEAST_SLEEP), None);
        if member.is_vm() {
            let Some(mut next) = ask_for_timer(link, &mut traffic).await else {
                return Ok(None);
            };
            // It sleeps with its page cache, which it may need again, but not with what it has
            // freed.
            if member.jail.held_and_dirty_bytes().0 > self.trimmed_bytes + TRIM_BYTES {
                let _ = link.trim(member.jail.pid(), false).await;
                self.trimmed_bytes = member.jail.held_and_dirty_bytes().0;
                traffic = link.namespace().watch_traffic().context("watching for packets")?;
                let Some(again) = ask_for_timer(link, &mut traffic).await else {
                    return Ok(None);
                };
                next = again;
            }
            (mode, timer) = (Mode::All, Some(next));
        }
        let mut has_traffic = false;
        let cancel = async {
            traffic.next().await;
            has_traffic = true;
        };
        let Outcome::Done { next_timer } = self.swap_out(mode, cancel).await? else {
            return Ok(None);
        };
        let (now, bytes) = (Instant::now(), member.state().swapped_bytes);
        self.trimmed_bytes = self.trimmed_bytes.min(bytes);
        let timer = timer.unwrap_or(now + next_timer.unwrap_or(Duration::MAX).min(LONGEST_SLEEP));
        let ahead = Duration::from_millis(bytes * 1000 / BYTES_PER_SECOND);
        let wake_at = if has_traffic { now } else { timer.checked_sub(ahead).unwrap_or(now) };
        Ok(Some(Alarm { traffic: Some(traffic), time: Some((wake_at, Reason::Woken)) }))
    }

    async fn leave_now(&mut self, is_busy: bool) -> Result<Option<Alarm>> {
        let guest = self.member.guest.as_ref().filter(|_| !is_busy);
        let traffic = guest.map(|guest| guest.link.namespace().watch_traffic()).transpose()?;
        let outcome = self.swap_out(Mode::All, pending()).await?;
        let time = Instant::now() + if is_busy { Duration::ZERO } else { TIMER_SLACK };
        let alarm = Alarm { traffic, time: Some((time, Reason::Turn)) };
        Ok(matches!(outcome, Outcome::Done { .. }).then_some(alarm))
    }

    async fn trim(&mut self) -> Result<()> {
        let member = self.member.clone();
        let link = &member.guest.as_ref().context("only a guest can trim")?.link;
        if link.trim(member.jail.pid(), true).await.unwrap_or(false) {
            self.swap_out(Mode::Zeros, pending()).await?;
        }
        Ok(())
    }

    /// Runs a swapper to its end. It gives up early if `cancel` resolves or the VM is pinned.
    /// Whatever comes of it, only [`Self::arrive`] lets the jail run again.
    async fn swap_out(&mut self, mode: Mode, cancel: impl Future<Output = ()>) -> Result<Outcome> {
        let (member, file) = (self.member.clone(), self.open_file().await?);
        let job = Job {
            mode,
            cgroup: member.jail.unified_folder()?,
            max_bytes: 2 * member.jail.held_and_dirty_bytes().0 + GROWTH_BYTES,
            own_cgroups: member.jail.swappers_cgroup()?,
            constant_file: member.is_vm().then(|| Path::new(inside::TEMPLATE).join(files::MEMORY)),
        };
        // This path still works after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sandboxd").args([SWAPPER_COMMAND, &serde_json::to_string(&job)?]).env_clear();
        command
            .stdin(Stdio::piped())
            .stdout(file.as_ref().as_ref().try_clone()?)
            .stderr(Stdio::piped());
        member.update(|state| state.is_swapped = true);
        if member.state().phase == Phase::Gone {
            return Ok(Outcome::Cancelled);
        }
        let spawn = move || tokio::process::Command::from(command).spawn();
        let mut swapper = spawn_blocking(spawn).await?.context("starting a swapper")?;
        crash_point("swapping");
        let keep_going = swapper.stdin.take();
        let mut output = pin!(swapper.wait_with_output());
        let ended = tokio::select! {
            output = &mut output => Some(output),
            () = cancel => None,
            () = member.wait_until(|state| state.pins > 0 || state.phase == Phase::Gone) => None,
        };
        drop(keep_going);
        let output = match ended {
            Some(output) => output?,
            None => output.await?,
        };
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "its swapper failed with {}: {}",
            output.status,
            said.trim()
        );
        let bytes = spawn_blocking(move || file.page_bytes()).await??;
        member.update(|state| state.swapped_bytes = bytes.unwrap_or(0));
        Ok(serde_json::from_str(&said)?)
    }

    /// Gives the jail its memory back, and lets it run. If that is impossible, it is killed, and a
    /// sandbox keeps its files as with any lost VM.
    async fn arrive(&mut self, awake_since: Option<Instant>) {
        let member = self.member.clone();
        let was_swapped = member.state().is_swapped;
        for attempt in (1..=SWAP_IN_ATTEMPTS).filter(|_| was_swapped) {
            match self.swap_in().await {
                _ if member.state().phase == Phase::Gone => return,
                Ok(()) => break,
                Err(error) if attempt == SWAP_IN_ATTEMPTS => {
                    tracing::error!("its memory can't be read back: {error:#}");
                    member.jail.kill();
                    return member.jail.exited().await;
                }
                Err(_) => tokio::select! {
                    () = member.jail.exited() => return,
                    () = sleep(Duration::from_millis(100) * attempt) => {}
                },
            }
        }
        member.update(|state| {
            (state.is_swapped, state.swapped_bytes) = (false, 0);
            state.phase = Phase::Awake { since: awake_since.unwrap_or_else(Instant::now) };
        });
    }

    async fn clear_file(&mut self) {
        if let Some(file) = self.file.take_if(|_| !self.member.state().is_swapped) {
            // The next swapper would clear it too.
            let _ = spawn_blocking(move || file.clear()).await;
        }
    }

    async fn swap_in(&mut self) -> Result<()> {
        let (member, file) = (self.member.clone(), self.open_file().await?);
        spawn_blocking(move || swap_in(&member.freezer, &file)).await??;
        crash_point("swapped-in");
        Ok(())
    }

    async fn open_file(&mut self) -> Result<Arc<SwapFile>> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let (path, open): (_, fn(&Path) -> _) = match &self.place {
            SwapPlace::File(path) => (path.clone(), SwapFile::open),
            SwapPlace::Folder(path) => (path.clone(), SwapFile::unnamed),
        };
        let file = spawn_blocking(move || open(&path)).await?.context("opening its swap file")?;
        Ok(self.file.insert(file.into()).clone())
    }
}

/// When a VM must run again, or `None` if that is too soon or unknown.
async fn ask_for_timer(link: &Link, traffic: &mut TrafficWatch) -> Option<Instant> {
    let asked_at = Instant::now();
    let left = link.next_timer(traffic).await.ok()?.unwrap_or(Duration::MAX);
    (left >= LEAST_SLEEP).then(|| asked_at + left.min(LONGEST_SLEEP))
}
