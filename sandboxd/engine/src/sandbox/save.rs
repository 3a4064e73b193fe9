//! Takes a snapshot of a running sandbox.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use guest_protocol::Settle;
use sandboxd_runtime::DISK_PATHS;
use sandboxd_snapshot::{Draft, Memory, MemorySource, Snapshot, Source};
use sandboxd_store::{Keep, SandboxRecord};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Run;
use crate::cluster::Need;
use crate::crash_point::crash_point;
use crate::guest::Control;
use crate::metrics::Stopwatch;
use crate::seed::Saved;
use crate::{Engine, Error};

/// Half of what E2B's clients wait.
pub const ASKED_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a slow guest may hold a turn to save, before the next one in line gets it.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum What {
    /// The guest gets that long to ready its disk, and at most `limits.hung_seconds`.
    Settled(Keep, Duration),
    /// The disk as a power cut would leave it, which needs nothing of the guest.
    BareDisk,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Then {
    RunOn,
    StayStopped,
}

impl Engine {
    /// The snapshot that a sandbox was started from. A new one links to its layers and packs.
    pub(super) async fn base_of(
        self: &Arc<Self>,
        record: &SandboxRecord,
    ) -> anyhow::Result<Option<Arc<Snapshot>>> {
        match &record.base {
            Some(base) => self.whole_snapshot(&record.team, &base.snapshot).await.map(Some),
            None => Ok(None),
        }
    }

    /// Whether the memory of a sandbox that got it in this way can be saved.
    pub(crate) fn check_saving(&self, memory: Memory) -> Result<(), Error> {
        let why = match memory {
            Memory::Copy | Memory::Lazy => {
                Err("memory can be saved only with start.restore = \"mmap\"".into())
            }
            Memory::Mmap => self.cloner.runtime.check_saving(),
        };
        why.map_err(|why| Error::Unsupported(format!("{why}; only the disk can be saved")))
    }
}

impl Run {
    /// After a failure, the VM runs on.
    pub async fn save(
        &mut self,
        engine: &Arc<Engine>,
        record: &SandboxRecord,
        what: What,
        then: Then,
    ) -> Result<Saved, Error> {
        let template = engine.open_template(&record.build_id, Need::Readable).await?;
        let with_memory = matches!(what, What::Settled(Keep::Memory, _));
        if with_memory {
            engine.check_saving(template.manifest.memory)?;
        }
        let snapshot_store = engine.snapshot_stores.of(&record.team)?;
        let base = engine.base_of(record).await?;
        let mapped =
            base.clone().filter(|_| record.base.as_ref().is_some_and(|base| base.is_mapped));
        let parent = self.checkpoint.as_ref().and_then(|id| snapshot_store.get(id)).or(base);

        let mut turn = Some(engine.admission.turn_to_save().await);
        let mut watch = Stopwatch::start();
        let mut step = |name| {
            watch.lap(name);
            crash_point(name);
        };
        let read = async {
            if let What::Settled(keep, time_limit) = what {
                let mut settled = std::pin::pin!(self.settle(engine, keep, time_limit));
                if timeout(TURN_TIMEOUT, &mut settled).await.ok().transpose()?.is_none() {
                    turn = None;
                    settled.await?;
                    turn = Some(engine.admission.turn_to_save().await);
                }
            }
            step("settle");
            let vm = &self.machine.vm;
            engine.cloner.in_time(vm.pause()).await?;
            step("stop");
            let mut memory = None;
            if with_memory {
                let hypervisor = vm.hypervisor(&template)?;
                let (ram, devices) =
                    engine.cloner.in_time(vm.save_memory(template.manifest.shape)).await?;
                memory = Some(MemorySource {
                    ram,
                    mapped,
                    hypervisor,
                    devices,
                    read_soon: then == Then::RunOn,
                });
            }
            step("devices");
            let (build, template) = (record.build_id.clone(), template.clone());
            let source = Source {
                build,
                template,
                parent,
                written: engine.cloner.in_time(vm.written()).await?,
                paths: DISK_PATHS,
                memory,
            };
            let draft = vm
                .watching(async {
                    spawn_blocking(move || Draft::read(snapshot_store, source)).await?
                })
                .await?;
            step("read");
            Ok::<_, Error>(draft)
        };
        let draft = read.await;
        let is_stopped = draft.is_ok() && then == Then::StayStopped;
        let commit = async {
            let _turn = turn;
            let draft = draft?;
            let snapshot =
                spawn_blocking(move || draft.commit()).await.map_err(anyhow::Error::from)??;
            engine.hold_snapshot(&record.team, &snapshot).await?;
            Ok::<_, Error>(snapshot)
        };
        let carry_on = async {
            if !is_stopped {
                self.carry_on(engine).await;
            }
        };
        let (snapshot, ()) = tokio::join!(commit, carry_on);
        if snapshot.is_err() && is_stopped {
            self.carry_on(engine).await;
        }
        let snapshot: Arc<_> = snapshot?;
        step("sync");
        engine.metrics.saved(&watch);
        self.checkpoint = Some(snapshot.id.clone());
        Ok(Saved { snapshot, build_id: record.build_id.clone(), template, image: None })
    }

    async fn settle(&self, engine: &Engine, keep: Keep, time_limit: Duration) -> Result<(), Error> {
        let time_limit =
            time_limit.min(Duration::from_secs(engine.settings.limits.hung_seconds.get().into()));
        let call = async {
            Control::connect(&self.machine.link)
                .await?
                .settle(Settle { whole: keep == Keep::Disk })
                .await
        };
        let answer = timeout(time_limit, self.machine.vm.watching(call)).await;
        let answer = answer.map_err(|_| anyhow!("it did not answer in {time_limit:?}")).flatten();
        answer
            .context("the guest's agent did not get its disk ready")
            .map_err(|error| Error::Unresponsive(format!("{error:#}")))
    }
}
