//! Starts VMs on one runtime, in the slots of one pool.
//!
//! The kind of machine that this node builds is described here, so this is where `start.restore`
//! and `start.root` take effect. All other code that starts or saves a VM finds them in its
//! template's manifest.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sandboxd_common::{Error, StartSettings, Stopwatch, seconds};
use sandboxd_jail::{Found, Lease, Refusals, SlotPool, Wanted, inside};
use sandboxd_net::egress::{Attachment, Egress, Rules};
use sandboxd_runtime::{MachineSpec, Runtime, State};
use sandboxd_snapshot::{
    Agent, Defaults, Disk, Hypervisor, Isolation, Manifest, Memory, Recipe, Root, Shape, files,
};
use sandboxd_store::TeamId;

use crate::anonymous::AnonymousVm;
use crate::control::Control;
use crate::machine::Machine;

/// Enough for a guest under nested emulation on a busy host.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(600);

/// Each takes a PCI slot and slows a restore, so more layers than this share one device.
const MAX_LAYER_DEVICES: usize = 4;

#[derive(Debug)]
pub struct Launcher {
    pub runtime: Arc<dyn Runtime>,
    /// These only restore the snapshots that they have saved.
    pub earlier_runtimes: Vec<Arc<dyn Runtime>>,
    pub slots: Arc<SlotPool>,
    pub egress: Arc<Egress>,
    /// The longest that a start, or another call to a VMM, may take.
    pub timeout: Duration,
    memory: Memory,
    root: Root,
}

#[derive(Clone, Debug)]
pub struct SlotOptions {
    pub folder: PathBuf,
    pub first_uid: u32,
    pub spare: usize,
    /// Where to note the system calls that VMMs are refused, if anywhere.
    pub refusals: Option<Refusals>,
}

impl Launcher {
    /// Also returns the `wanted` slots that an earlier daemon has left, and removes all others.
    pub async fn open(
        runtime: Arc<dyn Runtime>,
        earlier_runtimes: Vec<Arc<dyn Runtime>>,
        egress: Arc<Egress>,
        settings: &StartSettings,
        slots: SlotOptions,
        wanted: &HashMap<Lease, Wanted>,
    ) -> Result<(Arc<Self>, Found), Error> {
        let (memory, root) = (settings.restore, settings.root);
        let config = sandboxd_jail::Config {
            folder: slots.folder,
            root: runtime.root().to_owned(),
            devices: runtime.devices(memory),
            containers: runtime.containers(),
            nft: pmem_base::tool::find("nft")?,
            first_uid: slots.first_uid,
            spare: slots.spare,
            refusals: slots.refusals,
        };
        let (slots, found) = SlotPool::open(config, wanted).await?;
        let timeout = seconds(settings.timeout_seconds);
        Ok((Self { runtime, earlier_runtimes, slots, egress, timeout, memory, root }.into(), found))
    }

    pub fn hypervisor(&self) -> &Hypervisor {
        self.runtime.hypervisor()
    }

    pub fn has_vms(&self) -> bool {
        self.hypervisor().isolation() == Isolation::Vm
    }

    /// Whether layers can be partitions of one device.
    pub fn can_partition(&self) -> bool {
        self.has_vms() && self.root.is_pmem()
    }

    /// The most layers that a template can have. A device has 255 partitions, a container gets 253
    /// mounts, and a guest has 31 PCI devices.
    pub fn max_layers(&self) -> usize {
        if self.has_vms() && !self.root.is_pmem() { 16 } else { 240 }
    }

    /// Fails if sandboxes are containers here. `feature` is what needs a kernel of its own.
    pub fn require_vms(&self, feature: &str) -> Result<(), Error> {
        self.has_vms().then_some(()).ok_or_else(|| {
            Error::Unsupported(format!(
                "{feature} needs a VM, and this server's sandboxes are containers"
            ))
        })
    }

    /// Describes a template that is captured on this node.
    pub fn manifest(
        &self,
        shape: Shape,
        layers: usize,
        defaults: Defaults,
        recipe: Recipe,
    ) -> Manifest {
        Manifest {
            format: Manifest::FORMAT,
            shape,
            hypervisor: self.hypervisor().clone(),
            agent: Agent {
                protocol: guest_protocol::VERSION,
                envd_version: guest_protocol::ENVD_VERSION.into(),
            },
            memory: self.memory,
            root: self.root,
            layers: (0..layers).map(|height| format!("layer{height}.erofs")).collect(),
            layer_device_mib: (self.can_partition() && layers > MAX_LAYER_DEVICES).then_some(0),
            is_image: false,
            modules: self.has_vms().then(|| files::MODULES.into()),
            datasets: Vec::new(),
            disk: Disk { file: "disk.raw".into(), format: "raw".into() },
            defaults,
            recipe,
            is_for_build: false,
            buildah_images: None,
        }
    }

    /// Whether new sandboxes may start from this template. If not, it must be captured again.
    pub fn can_clone(&self, manifest: &Manifest) -> bool {
        manifest.hypervisor.fits(self.hypervisor()).is_ok()
            && (manifest.memory, manifest.root) == (self.memory, self.root)
    }

    /// Fails unless the memory of this template's clones can be saved. With no template, it asks
    /// about those that this node captures.
    pub fn check_saving_memory(&self, template: Option<&Manifest>) -> Result<(), Error> {
        let checked = match template.map_or(self.memory, |manifest| manifest.memory) {
            Memory::Copy | Memory::Lazy => {
                Err("memory can be saved only with start.restore = \"mmap\"".into())
            }
            Memory::Mmap => self.runtime.check_saving(),
        };
        checked.map_err(|why| Error::Unsupported(format!("{why}; only the disk can be saved")))
    }

    /// The runtime that can restore what this hypervisor saved. The error says why the usual one
    /// can't.
    pub fn runtime_for(&self, saved_by: &Hypervisor) -> Result<&Arc<dyn Runtime>> {
        saved_by.fits(self.hypervisor()).map(|()| &self.runtime).or_else(|error| {
            let mut others = self.earlier_runtimes.iter();
            others.find(|it| saved_by.fits(it.hypervisor()).is_ok()).ok_or(error)
        })
    }

    /// Above all, the host must never mount a disk whose blocks a VM's guest has written.
    pub fn check_isolation(&self, template: &Manifest) -> Result<(), Error> {
        if template.hypervisor.isolation() == self.hypervisor().isolation() {
            return Ok(());
        }
        Err(Error::Conflict(format!(
            "it was saved on the runtime {}, and nothing moves between containers and VMs; it was \
             left as it is",
            template.hypervisor.name
        )))
    }

    /// Restores or boots a VM and lets it run. Its working set is mapped meanwhile.
    pub async fn start(&self, spec: &MachineSpec, watch: &mut Stopwatch) -> Result<AnonymousVm> {
        self.check_isolation(&spec.template.manifest)?;
        let runtime = match &spec.state {
            State::Saved(memory) => self.runtime_for(&memory.hypervisor)?,
            State::Template | State::Off => &self.runtime,
        };
        let slot = if Arc::ptr_eq(runtime, &self.runtime) {
            self.slots.take().await
        } else {
            let devices = runtime.devices(spec.template.manifest.memory);
            self.slots.take_with(runtime.root().into(), devices).await
        };
        let slot = slot.context("getting a jail")?;
        watch.lap("slot");
        let mut machine = Machine::new(runtime.start(slot, spec).await?);
        machine.mapped.extend(spec.replacements.iter().map(|(_, file)| file.clone()));
        machine.mapped.extend(spec.extents.iter().flat_map(|extents| extents.tier_files.clone()));
        if spec.disk.is_some() {
            machine.vm.note_hypervisor(runtime.hypervisor())?;
        }
        watch.lap("restore");
        if let State::Off = spec.state {
            let mut control = machine.wait_for_agent().await?;
            machine.vm.map_layers(&spec.template).await?;
            machine.complete_root(&mut control, &spec.template).await?;
            watch.lap("boot");
            return Ok(AnonymousVm::new(machine, control));
        }
        machine.vm.map_layers(&spec.template).await?;
        if let Some(working_set) = spec.working_set.clone() {
            let pid = machine.vm.jailed.pid();
            tokio::task::spawn_blocking(move || {
                // The clone takes its own page faults if this fails.
                if let Err(error) = working_set.map_into(pid, inside::TEMPLATE) {
                    tracing::debug!("mapping the working set: {error}");
                }
            });
        }
        machine.vm.resume().await?;
        watch.lap("resume");
        let mut control = machine.vm.watching(Control::connect_lasting(&machine.link)).await?;
        watch.lap("connect");
        if matches!(spec.state, State::Template) && spec.template.manifest.is_image {
            machine.complete_root(&mut control, &spec.template).await?;
            watch.lap("root");
        }
        Ok(AnonymousVm::new(machine, control))
    }

    /// Gives a build's VM a way out to the network, on which only the operator's rules apply.
    pub async fn attach_for_build(
        &self,
        team: Option<&TeamId>,
        machine: &Machine,
    ) -> Result<Attachment> {
        let egress = self.egress.of_team(team.map_or("", TeamId::as_str));
        Ok(egress.attach(None, machine.vm.jailed.namespace(), &Rules::default()).await?)
    }

    /// Gives up on `work` after `start.timeout_seconds`.
    pub async fn with_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late =
            |_| anyhow!("the VM did not answer in {:?} (start.timeout_seconds)", self.timeout);
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }
}
