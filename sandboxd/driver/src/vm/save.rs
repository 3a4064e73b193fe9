//! Takes a snapshot of a running VM. The guest is stopped only while its changes are read, and may
//! run again while they are synced to disk. If they are many, it waits for that, and then maps them
//! from the snapshot.

use std::time::Duration;

use anyhow::{Context, anyhow};
use sandboxd_admission::SaveTurn;
use sandboxd_artifacts::{Need, OpenSnapshot};
use sandboxd_common::{Error, Result, Stopwatch, crash_point, seconds};
use sandboxd_governor::Awake;
use sandboxd_runtime::DISK_PATHS;
use sandboxd_sandbox::{AfterSave, Hold, Save, Vm};
use sandboxd_snapshot::{Draft, Isolation, MemorySource, Remap, RemapThresholds, Shape, Source};
use sandboxd_store::{Keep, SandboxRecord};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::RunningVm;

/// How long a guest that is slow to flush may hold a turn to save, before the next in line gets it.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);
/// Only a VMM that its guest has taken over takes this long.
const REMAP_TIMEOUT: Duration = Duration::from_secs(300);

impl RunningVm {
    /// A checkpoint has a `hold`. Its guest will soon be saved again, so it refers only to pages that
    /// the guest can map.
    pub(super) async fn take_snapshot(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        after: AfterSave,
        hold: Option<Hold>,
    ) -> Result<OpenSnapshot> {
        let host = self.host.clone();
        let (launcher, replication) = (&host.launcher, &host.artifacts.replication);
        let template = replication.open_template(&record.build_id, Need::Readable).await?;
        if save.keep() == Keep::Memory {
            launcher.check_saving_memory(Some(&template.manifest))?;
        }
        let store = host.artifacts.local.snapshots.of(&record.team).await?;
        let base = host.base_of(record).await?;
        let image_of = base.clone().filter(|_| record.base.as_ref().is_some_and(|it| it.is_mapped));
        let [parent, memory_parent] =
            [Keep::Disk, Keep::Memory].map(|of| self.earlier.parent(&store, of).or(base.clone()));
        let (shape, is_checkpoint) = (template.manifest.shape, hold.is_some());

        let mut turn = self.turn_to_save(record, shape, save.keep(), after).await?;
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
                let (hypervisor, read_soon) =
                    (vm.hypervisor(&template)?, after != AfterSave::StayPaused);
                let saved = launcher.with_timeout(vm.save_memory(shape));
                let (ram, devices) = saved.await?;
                memory = Some(MemorySource {
                    parent: memory_parent,
                    ram,
                    image_of,
                    hypervisor,
                    devices,
                    read_soon,
                    shares_with_team: !is_checkpoint,
                });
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
        let may_remap = !stays_paused
            && launcher.runtime.maps_extents()
            && template.manifest.hypervisor.isolation() == Isolation::Vm;
        let remap = draft
            .as_ref()
            .ok()
            .filter(|_| may_remap)
            .and_then(|it| it.remap(RemapThresholds::default()));
        let is_mapped = remap.is_some();
        let (synced, has_synced) = oneshot::channel();
        let commit = async {
            let (_turn, draft) = (turn, draft?);
            let snapshot = spawn_blocking(move || draft.commit()).await??;
            let _ = synced.send(());
            replication.register_snapshot(&record.team, &snapshot).await?;
            Ok::<_, Error>(snapshot)
        };
        let run_on = async {
            if let Some(remap) = remap
                && (!remap.needs_commit || has_synced.await.is_ok())
            {
                self.remap(remap, shape).await;
            }
            if !stays_paused {
                self.unpause().await;
            }
            drop(hold);
        };
        let (snapshot, ()) = tokio::join!(commit, run_on);
        if snapshot.is_err() && stays_paused {
            self.unpause().await;
        }
        let snapshot = snapshot?;
        self.earlier.add(&snapshot, save.keep(), is_mapped);
        step("sync");
        host.metrics.saved(&watch);
        Ok(OpenSnapshot::local(snapshot, template))
    }

    /// If this fails, the guest keeps its own pages, and its next snapshot reads them again.
    async fn remap(&self, remap: Remap, shape: Shape) {
        let vm = &self.machine.vm;
        let work = async { vm.remap(spawn_blocking(move || remap.open()).await??, shape).await };
        crash_point("remap");
        match timeout(REMAP_TIMEOUT, work).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("mapping its snapshot's pages: {error:#}"),
            Err(_) => {
                tracing::error!("its VMM did not map its snapshot's pages in {REMAP_TIMEOUT:?}");
                vm.jailed.kill();
            }
        }
    }

    async fn turn_to_save(
        &self,
        record: &SandboxRecord,
        shape: Shape,
        keep: Keep,
        after: AfterSave,
    ) -> Result<SaveTurn> {
        let (admission, vm, team) = (&self.host.admission, &self.machine.vm, &record.team);
        let (mut memory, disk) = (0, vm.disk().bytes());
        if keep == Keep::Memory {
            memory = vm.unsaved_bytes(shape, self.earlier.are_unknown).await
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
                let _ = link.trim_for_snapshot(vm.jailed.pid()).await;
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
