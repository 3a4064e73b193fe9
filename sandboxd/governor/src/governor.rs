//! What the rest of the daemon asks of the governor.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::Thread;

use anyhow::Context;
use async_trait::async_trait;
use sandboxd_admission::Admission;
use sandboxd_common::{Error, Metrics, Result, SleepSettings, seconds};
use sandboxd_jail::{JailHandle, MemoryBudget};
use sandboxd_machine::Machine;
use sandboxd_store::{SandboxRecord, TeamId};
use sandboxd_swap::{Freezer, SwapFile};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use crate::bandwidth::Bandwidth;
use crate::disk::DiskGuard;
use crate::member::{Governed, Guest, Member, State};
use crate::memory::Pressure;
use crate::monitor::{Monitor, Shared};
use crate::sleep::{Sleeper, SwapPlace};
use crate::starts::Room;

/// About what a browser takes with its first page.
const BROWSER_BYTES: u64 = 128 << 20;

#[derive(Debug)]
pub struct Parts {
    pub settings: SleepSettings,
    pub admission: Arc<Admission>,
    pub metrics: Arc<Metrics>,
    /// The folder of the slots whose jails it governs.
    pub slots: PathBuf,
}

#[derive(Debug)]
pub struct Governor {
    parts: Parts,
    shared: Arc<Shared>,
    monitor: Thread,
}

impl Governor {
    /// Blocks while it measures for the first time.
    pub fn start(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let Parts { settings, admission, metrics, slots } = &parts;
        let (budget, shared) = (MemoryBudget::open(slots)?, Arc::new(Shared::default()));
        let disk = DiskGuard::new(slots.clone(), admission.clone());
        let bandwidth = Bandwidth::of(slots)
            .inspect_err(|error| tracing::info!("teams get no fair shares of the disk: {error:#}"));
        let (admission, metrics) = (admission.clone(), metrics.clone());
        let mut monitor = Monitor::new(*settings, admission, metrics, budget, disk, bandwidth.ok());
        monitor.look(&shared, false).context("measuring the host's memory and disk")?;
        let (weak, thread) =
            (Arc::downgrade(&shared), std::thread::Builder::new().name("governor".into()));
        let monitor = thread.spawn(move || monitor.run(&weak))?.thread().clone();
        Ok(Arc::new(Self { parts, shared, monitor }))
    }

    pub fn pressure(&self) -> Pressure {
        *self.shared.pressure.borrow()
    }

    /// Resolves while caches and standbys should go.
    pub async fn under_pressure(&self) {
        // The sender is ours, so waiting can't fail.
        let _ = self.shared.pressure.subscribe().wait_for(|it| *it > Pressure::None).await;
    }

    /// Asks for the memory that a start will take. [`Self::wait_for`] must follow.
    pub fn ask_for_room(&self, team: &TeamId, bytes: u64) -> Room {
        self.shared.starts.lock().ask(team, bytes)
    }

    pub async fn wait_for(&self, room: &Room) -> Result<()> {
        if room.is_granted() {
            return Ok(());
        }
        self.monitor.unpark();
        let longest = seconds(self.parts.admission.limits.queue_seconds);
        timeout(longest, room.0.granted.wait()).await.map(drop).map_err(|_| {
            self.parts.metrics.refused("memory_reserve_mib");
            Error::Busy(format!(
                "the host had no memory for a start in {longest:?} (limits.memory_reserve_mib); try \
                 again later"
            ))
        })
    }

    /// Takes charge of a sandbox's VM that has just started.
    pub fn govern(&self, machine: &Machine, record: &SandboxRecord) -> Governed {
        self.join_sandbox(machine, record, None)
    }

    /// Takes charge of a VM that the last daemon left, perhaps asleep or frozen. It is woken, since
    /// packets may have come for it. Also returns whether it was asleep.
    pub async fn adopt(&self, machine: &Machine, record: &SandboxRecord) -> (Governed, bool) {
        let path = machine.vm.jailed.swap_file();
        let read = move || SwapFile::open(&path)?.page_bytes();
        // A file that can't be read fails again when it is swapped in, which is then dealt with.
        let bytes = tokio::task::spawn_blocking(read).await.ok().and_then(|it| it.ok()).flatten();
        machine.vm.jailed.handle().lift_disk_limits();
        let governed = self.join_sandbox(machine, record, Some(bytes.unwrap_or(0)));
        self.monitor.unpark();
        (governed, bytes.is_some())
    }

    fn join_sandbox(
        &self,
        machine: &Machine,
        record: &SandboxRecord,
        swapped: Option<u64>,
    ) -> Governed {
        let span = tracing::info_span!(parent: None, "sandbox", id = record.id);
        self.join_vm(machine, record.team.clone(), swapped, span)
    }

    /// Takes charge of a browser's VM that has just started.
    pub fn govern_browser(&self, machine: &Machine, team: &str) -> Governed {
        let span = tracing::info_span!(parent: None, "browser", pid = machine.vm.jailed.pid());
        self.join_vm(machine, team.to_owned().into(), None, span)
    }

    fn join_vm(
        &self,
        machine: &Machine,
        team: TeamId,
        swapped: Option<u64>,
        span: tracing::Span,
    ) -> Governed {
        let (jailed, link) = (&machine.vm.jailed, machine.link.clone());
        let guest =
            Guest { link, disk: machine.vm.disk(), is_container: machine.vm.is_container() };
        let place = SwapPlace::File(jailed.swap_file());
        Governed(self.join(team, jailed.handle(), Some(guest), State::new(swapped), place, span))
    }

    /// A jail that can't be frozen runs with no governor.
    fn join(
        &self,
        team: TeamId,
        jail: JailHandle,
        guest: Option<Guest>,
        state: State,
        place: SwapPlace,
        span: tracing::Span,
    ) -> Option<Arc<Member>> {
        let freezer = jail.unified_folder().and_then(|folder| Freezer::open(&folder));
        let freezer = freezer
            .inspect_err(|error| tracing::warn!(parent: &span, "it can't sleep: {error:#}"))
            .ok()?;
        guest.iter().for_each(|guest| guest.link.set_run_state(state.run_state()));
        let (state, monitor) = (watch::Sender::new(state), self.monitor.clone());
        let member =
            Arc::new(Member { team, jail, freezer, guest, state, monitor, span: span.clone() });
        self.shared.joining.lock().push(member.clone());
        tokio::spawn(
            Sleeper::new(member.clone(), self.parts.metrics.clone(), place).run().instrument(span),
        );
        Some(member)
    }
}

#[async_trait]
impl browser_pool::Governor for Governor {
    async fn wait_for_room(&self, team: &str) -> Result<(), String> {
        let room = self.ask_for_room(&team.to_owned().into(), BROWSER_BYTES);
        self.wait_for(&room).await.map_err(|error| error.to_string())
    }

    fn govern(&self, team: &str, jail: JailHandle) {
        let span = tracing::info_span!(parent: None, "browser", pid = jail.pid());
        let place = SwapPlace::Folder(self.parts.slots.clone());
        self.join(team.to_owned().into(), jail, None, State::new(None), place, span);
    }

    async fn under_pressure(&self) {
        Self::under_pressure(self).await;
    }
}
