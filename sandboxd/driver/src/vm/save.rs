//! Takes a snapshot of a running VM. The guest is stopped only while its changes are read, and may
//! run again while they are synced to disk.

use std::time::Duration;

use anyhow::{Context, anyhow};
use sandboxd_admission::SaveTurn;
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result, Stopwatch, crash_point, seconds};
use sandboxd_governor::Awake;
use sandboxd_runtime::DISK_PATHS;
use sandboxd_sandbox::{AfterSave, Save, Vm};
use sandboxd_snapshot::{Draft, MemorySource, Source};
use sandboxd_store::{Keep, SandboxRecord};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::RunningVm;

/// How long a guest that is slow to flush may hold a turn to save, before the next in line gets it.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

impl RunningVm {
    pub(super) async fn take_snapshot(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        after: AfterSave,
    ) -> Result<OpenSnapshot> {
        let host = self.host.clone();
        let (launcher, replication) = (&host.launcher, &host.artifacts.replication);
        let template = replication.open_template(&record.build_id, Need::Readable).await?;
        if save.keep() == Keep::Memory {
            launcher.check_saving_memory(Some(&template.manifest))?;
        }
        let store = host.artifacts.local.snapshots.of(&record.team).await?;
        let base = host.base_of(record).await?;
        let mapped = base.clone().filter(|_| record.base.as_ref().is_some_and(|it| it.is_mapped));
        let parent = self.last_snapshot.as_ref().and_then(|id| store.get(id)).or(base);

        let mut turn = self.turn_to_save(record, save.keep(), after).await?;
        self.awake = Some(self.wake_in(&mut turn).await?);
        let mut watch = Stopwatch::start();
        let mut step = |name| {
            watch.lap(name);
            crash_point(name);
        };
        let read = async {
            if let Save::Quiesced(keep, time_limit) = save {
                let mut quiesced = std::pin::pin!(self.quiesce(keep, time_limit, after));
                if timeout(TURN_TIMEOUT, &mut quiesced).await.ok().transpose()?.is_none() {
                    turn.step_aside_for(quiesced).await?;
                }
            }
            step("settle");
            let vm = &self.machine.vm;
            launcher.with_timeout(vm.pause()).await?;
            step("stop");
            let mut memory = None;
            if save.keep() == Keep::Memory {
                let (hypervisor, read_soon) = (vm.hypervisor(&template)?, after == AfterSave::Run);
                let saved = launcher.with_timeout(vm.save_memory(template.manifest.shape));
                let (ram, devices) = saved.await?;
                memory = Some(MemorySource { ram, mapped, hypervisor, devices, read_soon });
            }
            step("devices");
            let source = Source {
                build: record.build_id.clone(),
                template: template.clone(),
                parent,
                written: launcher.with_timeout(vm.written()).await?,
                paths: DISK_PATHS,
                memory,
            };
            let read = async { spawn_blocking(move || Draft::read(store, source)).await? };
            let draft = vm.watching(read).await?;
            step("read");
            Ok::<_, Error>(draft)
        };
        let draft = read.await;

        let stays_paused = draft.is_ok() && after == AfterSave::StayPaused;
        let commit = async {
            let (_turn, draft) = (turn, draft?);
            let snapshot = spawn_blocking(move || draft.commit()).await??;
            replication.register_snapshot(&record.team, &snapshot).await?;
            Ok::<_, Error>(snapshot)
        };
        let unpause = async {
            if !stays_paused {
                self.unpause().await;
            }
        };
        let (snapshot, ()) = tokio::join!(commit, unpause);
        if snapshot.is_err() && stays_paused {
            self.unpause().await;
        }
        let snapshot = snapshot?;
        step("sync");
        host.metrics.saved(&watch);
        self.last_snapshot = Some(snapshot.id.clone());
        Ok(OpenSnapshot::local(snapshot, template))
    }

    async fn turn_to_save(
        &self,
        record: &SandboxRecord,
        keep: Keep,
        after: AfterSave,
    ) -> Result<SaveTurn> {
        let (admission, vm, team) = (&self.host.admission, &self.machine.vm, &record.team);
        let (mut memory, disk) = (0, vm.disk().bytes());
        if keep == Keep::Memory {
            // A VMM's own memory is not saved, so this counts only the guest's where it can.
            let own = self.guest.memory().await.map(|used| used.guest_private_bytes);
            memory = own.unwrap_or_else(|_| vm.jailed.meter().held_bytes())
                + self.governed.swapped_bytes();
        }
        match after {
            AfterSave::Run => admission.turn_to_save(team, disk + memory).await,
            // Without a new overlay, the guest would damage its disk.
            AfterSave::StayPaused
                if vm.overlay_room(u64::from(record.disk_mib) << 20) == Some(0) =>
            {
                admission.turn_to_rescue(team, disk + memory).await
            }
            AfterSave::StayPaused => admission.turn_to_pause(team, disk, memory).await,
        }
    }

    /// Others get the turn while it waits for memory.
    async fn wake_in(&self, turn: &mut SaveTurn) -> Result<Awake> {
        let mut waking = std::pin::pin!(self.governed.keep_awake());
        let awake = match timeout(TURN_TIMEOUT, &mut waking).await {
            Ok(awake) => awake,
            Err(_) => turn.step_aside_for(async { Ok::<_, Error>(waking.await) }).await?,
        };
        awake.ok_or_else(|| {
            Error::DiskFull("the data folder is full; try again when there is room".into())
        })
    }

    async fn quiesce(&self, keep: Keep, time_limit: Duration, after: AfterSave) -> Result<()> {
        let time_limit = time_limit.min(seconds(self.host.admission.limits.hung_seconds));
        let (link, vm) = (&self.machine.link, &self.machine.vm);
        let call = async {
            // The zeros would stay in a VM that runs on. If this fails, the snapshot is only
            // larger.
            if keep == Keep::Memory && after == AfterSave::StayPaused && !vm.is_container() {
                let _ = link.trim(vm.jailed.pid(), false).await;
            }
            let mut control = self.machine.control().await?;
            self.machine.vm.watching(control.quiesce(keep == Keep::Disk)).await
        };
        let answer = link.timeout(time_limit, call).await;
        let answer = answer.ok_or_else(|| anyhow!("it did not answer in {time_limit:?}")).flatten();
        answer
            .context("the guest's agent did not get its disk ready")
            .map_err(|error| Error::Unresponsive(format!("{error:#}")))
    }
}
