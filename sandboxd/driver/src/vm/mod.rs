//! One running VM of a sandbox, from its start to its end.

mod earlier;
mod save;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::Result;
use sandboxd_governor::{Awake, Governed};
use sandboxd_machine::{Guest, Machine};
use sandboxd_net::egress::Attachment;
use sandboxd_sandbox::{AfterSave, Hold, Observation, Save, StoppedVm, Vm};
use sandboxd_store::{SandboxRecord, SandboxSpec};
use sandboxd_volumes::Mounts;
use tokio::time::Instant;

use self::earlier::EarlierSnapshots;
use self::watch::Watch;
use crate::host::Host;
use crate::samples::Sampled;
use crate::stopped::StoppedDisk;

/// Its fields are dropped in this order: the egress sockets must go before the slot does.
#[derive(Debug)]
pub struct RunningVm {
    pub guest: Arc<Guest>,
    sampled: Sampled,
    governed: Governed,
    /// From the start of a snapshot until the VM runs again.
    awake: Option<Awake>,
    /// None while the egress process is being replaced. The guest has no way out then.
    egress: Option<Attachment>,
    pub mounts: Mounts,
    machine: Machine,
    earlier: EarlierSnapshots,
    watch: Watch,
    host: Arc<Host>,
}

impl RunningVm {
    pub fn new(
        host: Arc<Host>,
        machine: Machine,
        egress: Option<Attachment>,
        record: &SandboxRecord,
    ) -> Self {
        Self::of(host.governor.govern(&machine, record), host, machine, egress, record)
    }

    /// The last daemon may have died in the middle of a snapshot, so the VM is unpaused first. A VM
    /// that sleeps was not in one.
    pub async fn adopt(
        host: Arc<Host>,
        machine: Machine,
        egress: Option<Attachment>,
        record: &SandboxRecord,
    ) -> Self {
        let (governed, was_asleep) = host.governor.adopt(&machine, record).await;
        let mounts = host.volumes.adopt(record, &machine).await;
        let mut vm = Self::of(governed, host, machine, egress, record);
        (vm.mounts, vm.watch.must_unpause) = (mounts, !was_asleep);
        vm.earlier = EarlierSnapshots::unknown();
        vm
    }

    fn of(
        governed: Governed,
        host: Arc<Host>,
        machine: Machine,
        egress: Option<Attachment>,
        record: &SandboxRecord,
    ) -> Self {
        let guest = Guest::new(&machine, host.browsers.clone(), record).into();
        let (awake, watch, (mounts, earlier)) = (None, Watch::new(), Default::default());
        let sampled = host.sampler.add(&machine, record);
        Self { guest, sampled, governed, awake, egress, mounts, machine, earlier, watch, host }
    }
}

#[async_trait]
impl Vm for RunningVm {
    fn guest(&self) -> Option<Arc<Guest>> {
        Some(self.guest.clone())
    }

    async fn watch(&mut self, record: &SandboxRecord) -> Observation {
        self.next_observation(record).await
    }

    async fn save(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        after: AfterSave,
    ) -> Result<OpenSnapshot> {
        self.take_snapshot(record, save, after, None).await
    }

    async fn checkpoint(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        hold: Hold,
    ) -> Result<OpenSnapshot> {
        self.take_snapshot(record, save, AfterSave::Run, Some(hold)).await
    }

    fn set_last_checkpoint(&mut self, snapshot: &str) {
        self.earlier.set_checkpoint(snapshot);
    }

    async fn unpause(&mut self) {
        self.awake = self.governed.keep_awake().await;
        if self.awake.is_none() {
            self.watch.must_unpause = true;
            return;
        }
        let (unpause, watch) = (self.machine.unpause(), &mut self.watch);
        match self.host.launcher.with_timeout(unpause).await {
            Ok(has_answered) => {
                (watch.paused_since, watch.may_be_frozen, self.awake) = (None, !has_answered, None);
            }
            Err(error) => {
                tracing::warn!("letting the VM run on: {error:#}");
                watch.paused_since.get_or_insert_with(Instant::now);
            }
        }
        (watch.answered_at, watch.asked_at, watch.must_unpause) = (Instant::now(), None, false);
    }

    async fn reconfigure(&mut self, old: &SandboxSpec, new: &SandboxRecord) -> Result<()> {
        self.guest.browser.reconfigure(&new.spec);
        if new.spec.network == old.network {
            return Ok(());
        }
        // After a failure, the old rules go with the attachment, and the next one has the new rules.
        let egress = self.egress.take();
        let network = self.host.networks.prepare(new).await?;
        if let Some(mut egress) = egress {
            match egress.update(&network.rules).await {
                Ok(()) => self.egress = Some(egress),
                Err(error) => tracing::warn!("updating the egress rules: {error}"),
            }
        }
        match &network.certificate {
            Some(certificate) => self.guest.trust(new, certificate, true).await,
            None => Ok(()),
        }
    }

    fn is_idle(&mut self) -> bool {
        Arc::strong_count(&self.guest) == 1
            && !self.guest.browser.is_open()
            && self.has_been_quiet()
    }

    fn has_shut_down(&self) -> bool {
        self.machine.vm.shutdown().is_some()
    }

    fn kill(&self) {
        self.machine.vm.jailed.kill();
    }

    async fn stop(self: Box<Self>) -> Box<dyn StoppedVm> {
        let Self { guest, sampled, governed, awake, egress, mounts, machine, host, .. } = *self;
        drop((guest, sampled, governed, awake, egress, mounts));
        Box::new(StoppedDisk { host, slot: machine.stop().await })
    }

    fn detach(self: Box<Self>) {
        self.machine.vm.jailed.abandon();
    }
}
