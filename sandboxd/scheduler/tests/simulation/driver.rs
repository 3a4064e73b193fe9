//! A fake runtime. Its VMs take time, fail, die and reboot, and its snapshots are real but empty.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::anyhow;
use async_trait::async_trait;
use sandboxd_admission::Admission;
use sandboxd_artifacts::{Artifacts, Need, OpenSnapshot};
use sandboxd_common::{Error, Result, Stopwatch};
use sandboxd_machine::Guest;
use sandboxd_runtime::DISK_PATHS;
use sandboxd_sandbox::{
    AfterSave, Driver, Observation, Resources, RestoreMode, Save, StartSource, Started, StoppedVm,
    Vm,
};
use sandboxd_snapshot::{Draft, GuestRam, Source, Written};
use sandboxd_store::{Base, Keep, SandboxRecord, SandboxSpec};
use tokio::time::sleep;

use crate::world::{Data, Power, Slot, World};

/// Every sandbox is created with this variable, so every VM must be given it.
pub const VARIABLE: &str = "KEY";

#[derive(Clone, Debug)]
pub struct FakeDriver {
    pub world: Arc<World>,
    pub artifacts: Arc<Artifacts>,
    pub admission: Arc<Admission>,
}

#[derive(Debug)]
struct FakeVm {
    driver: FakeDriver,
    slot: u32,
    /// Whether dropping this leaves the slot as it is.
    keeps_slot: bool,
}

#[derive(Debug)]
struct FakeDisk {
    driver: FakeDriver,
    slot: u32,
}

/// Notes a save that is dropped half way.
struct Writing<'a> {
    world: &'a World,
    is_done: bool,
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        if !self.is_done && !self.world.is_process_dying() {
            self.world.note("kill cut a save short", "");
        }
    }
}

impl FakeDriver {
    /// Does what the real driver does at a start: keeps the slots that rows need, and removes the
    /// others.
    pub fn adopt(&self, records: &[SandboxRecord]) -> HashMap<String, Resources> {
        let mut adopted = HashMap::new();
        self.world.slots.lock().retain(|&number, slot| {
            let Some(record) = records.iter().find(|it| it.slot == number && it.needs_slot())
            else {
                return false;
            };
            let (driver, mut resources) = (self.clone(), Resources::default());
            if record.paused.is_none() && slot.power != Power::Off {
                slot.event = (slot.power == Power::Paused).then_some(Observation::MayBePaused);
                resources.vm = Some(Box::new(FakeVm { driver, slot: number, keeps_slot: false }));
            } else {
                slot.power = Power::Off;
                resources.stopped = Some(Box::new(FakeDisk { driver, slot: number }));
            }
            adopted.insert(record.id.clone(), resources);
            true
        });
        adopted
    }

    fn slot<T>(&self, number: u32, read: impl FnOnce(&mut Slot) -> T) -> T {
        read(self.world.slots.lock().get_mut(&number).unwrap())
    }

    async fn step(&self, what: &str, most_millis: u32) -> Result<()> {
        sleep(self.world.delay(most_millis)).await;
        match self.world.fails(self.world.faults.vms, 4) {
            true => Err(anyhow!("{what} failed").into()),
            false => Ok(()),
        }
    }

    async fn write_snapshot(&self, record: &SandboxRecord, data: Data) -> Result<OpenSnapshot> {
        let replication = &self.artifacts.replication;
        // A real snapshot links to the files of the one that its VM started from.
        if let Some(base) = &record.base {
            let found = replication.whole_snapshot(&record.team, &base.snapshot).await;
            self.world.require(found.is_ok(), || format!("the base of {} is gone", record.id));
        }
        let template = replication.open_template(&record.build_id, Need::Whole).await?;
        let store = self.artifacts.local.snapshots.of(&record.team).await?;
        let _turn = self.admission.turn_to_save(&record.team, 0).await?;
        let mut writing = Writing { world: &self.world, is_done: false };
        let most_millis = if self.world.chance(15) { 4000 } else { 200 };
        let written = self.step("writing the snapshot", most_millis).await;
        writing.is_done = true;
        written?;
        let source = Source::<GuestRam> {
            build: template.id(),
            template: template.clone(),
            parent: None,
            written: Written::Interrupted("/dev/null".into()),
            paths: DISK_PATHS,
            memory: None,
        };
        let snapshot = Draft::read(store, source)?.commit()?;
        self.world.snapshots.lock().insert(snapshot.id.clone(), data);
        Ok(OpenSnapshot::local(snapshot, template))
    }
}

#[async_trait]
impl Driver for FakeDriver {
    async fn start(
        &self,
        source: &StartSource,
        record: &mut SandboxRecord,
        _: Option<&str>,
        _: &mut Stopwatch,
    ) -> Result<Started> {
        let (world, _turn) = (&self.world, self.admission.turn_to_start(&record.team).await?);
        world.require(record.spec.env.contains_key(VARIABLE), || "a VM has no variables".into());
        let mut data = Data::default();
        if let StartSource::Snapshot(open, mode) = source {
            world.require(open.snapshot.origin().is_ok(), || format!("{} is gone", open.id()));
            data = world.snapshots.lock()[open.id()].clone();
            data.memory.retain(|_| !matches!(mode, RestoreMode::Boot | RestoreMode::ReadFiles));
            record.base =
                Some(Base { snapshot: open.id().into(), is_own: false, is_mapped: false });
        }
        let (sandbox, changed) = (record.id.clone(), Arc::default());
        let slot = Slot { sandbox, power: Power::Running, data, event: None, changed };
        (record.slot, record.build_id) = (world.next_serial(), source.template().id());
        world.slots.lock().insert(record.slot, slot);
        let vm = Box::new(FakeVm { driver: self.clone(), slot: record.slot, keeps_slot: false });
        self.step("starting the VM", 300).await?;
        Ok(Started { vm, kind: "fake", pid: 0 })
    }

    fn check(&self, _: &SandboxSpec) -> Result<()> {
        Ok(())
    }
}

impl FakeVm {
    /// Fails if the VM has died.
    fn set_power(&self, power: Power) -> Result<()> {
        self.driver.slot(self.slot, |slot| match slot.power {
            Power::Off => Err(anyhow!("the VMM has exited").into()),
            _ => {
                slot.power = power;
                Ok(())
            }
        })
    }
}

#[async_trait]
impl Vm for FakeVm {
    fn guest(&self) -> Option<Arc<Guest>> {
        None
    }

    async fn watch(&mut self, _: &SandboxRecord) -> Observation {
        let changed = self.driver.slot(self.slot, |slot| slot.changed.clone());
        loop {
            match self.driver.slot(self.slot, |slot| (slot.event.take(), slot.power)) {
                (Some(observation), _) => return observation,
                (None, Power::Off) => return Observation::Lost("crash", "its VMM exited".into()),
                (None, Power::Paused) => {
                    self.driver.world.require(false, || "a VM was left paused".into());
                    return Observation::MayBePaused;
                }
                (None, Power::Running) => changed.notified().await,
            }
        }
    }

    async fn save(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        after: AfterSave,
    ) -> Result<OpenSnapshot> {
        let (driver, world) = (&self.driver, &self.driver.world);
        if world.is_disk_full() {
            world.note("save found no room", &record.id);
            return Err(Error::DiskFull("the disk is full".into()));
        }
        if matches!(save, Save::Quiesced(..)) && world.fails(world.faults.vms, 3) {
            // A pause that nobody waits for then saves the disk alone.
            world.may_lack_memory.lock().insert(record.id.clone());
            return Err(Error::Unresponsive("the agent did not answer".into()));
        }
        let take = async {
            self.set_power(Power::Paused)?;
            driver.step("reading the VM", 100).await?;
            self.set_power(Power::Paused)?;
            let mut data = driver.slot(self.slot, |slot| slot.data.clone());
            data.memory.retain(|_| save.keep() == Keep::Memory);
            driver.write_snapshot(record, data).await
        };
        let taken = take.await;
        if taken.is_err() || after == AfterSave::Run {
            self.unpause().await;
        }
        taken
    }

    async fn unpause(&mut self) {
        let _ = self.set_power(Power::Running);
    }

    async fn reconfigure(&mut self, _: &SandboxSpec, _: &SandboxRecord) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self) -> bool {
        self.driver.world.chance(80)
    }

    fn has_shut_down(&self) -> bool {
        false
    }

    fn kill(&self) {
        let _ = self.set_power(Power::Off);
    }

    async fn stop(mut self: Box<Self>) -> Box<dyn StoppedVm> {
        self.kill();
        self.keeps_slot = true;
        let sandbox = self.driver.slot(self.slot, |slot| slot.sandbox.clone());
        self.driver.world.may_lack_memory.lock().insert(sandbox);
        Box::new(FakeDisk { driver: self.driver.clone(), slot: self.slot })
    }

    fn detach(mut self: Box<Self>) {
        self.keeps_slot = true;
    }
}

impl Drop for FakeVm {
    fn drop(&mut self) {
        if !self.keeps_slot && !self.driver.world.is_process_dying() {
            self.driver.world.slots.lock().remove(&self.slot);
        }
    }
}

#[async_trait]
impl StoppedVm for FakeDisk {
    fn is_needed_by(&self, record: &SandboxRecord) -> bool {
        record.needs_slot() && record.slot == self.slot
    }

    async fn save_disk(&self, record: &SandboxRecord) -> Result<OpenSnapshot> {
        let disk = self.driver.slot(self.slot, |slot| slot.data.disk.clone());
        self.driver.write_snapshot(record, Data { disk, ..Data::default() }).await
    }

    fn discard(self: Box<Self>) {
        self.driver.world.slots.lock().remove(&self.slot);
    }
}

/// Makes things happen to VMs at random: some go idle or fill their overlays, and in seeds with
/// such faults, some die or reboot, and the disk is full at times.
pub async fn keep_disturbing(world: Arc<World>) {
    loop {
        sleep(world.delay(2000)).await;
        world.fill_disk(world.fails(world.faults.vms, 15));
        let mut slots = world.slots.lock();
        let Some(slot) =
            world.pick(slots.values_mut().filter(|it| it.power != Power::Off).collect())
        else {
            continue;
        };
        let (what, event) = match world.random(0..if world.faults.vms { 5 } else { 3 }) {
            0 | 1 => ("guest went idle", Observation::Idle),
            2 => ("overlay filled up", Observation::OverlayFull),
            3 => ("guest rebooted", Observation::Rebooted),
            _ => ("VM died", Observation::Lost("crash", "its VMM exited".into())),
        };
        if matches!(event, Observation::Rebooted | Observation::Lost(..)) {
            slot.power = Power::Off;
            world.may_lack_memory.lock().insert(slot.sandbox.clone());
        }
        world.note(what, &slot.sandbox);
        slot.event = Some(event);
        slot.changed.notify_one();
    }
}
