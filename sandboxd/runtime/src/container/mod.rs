//! Containers, which share the host's kernel. The daemon treats each as a VM whose VMM is a
//! supervisor.
//!
//! A template with no processes to preserve consists only of its layers, and its agent starts
//! afresh each time. Any other template also has a CRIU checkpoint and the disk that goes with it.

mod criu;
mod supervisor;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use guest_image::{BASE, Cache, INTERPRETER};
use guest_protocol::container::USER_THREADS;
use sandboxd_container::{DISK_FILE, Layers, Start, Trust, share_pages};
use sandboxd_jail::{Containers, Jailed, Limits, Mount, ReadySlot, create_open_dir, inside};
use sandboxd_snapshot::{
    CheckpointStream, Hypervisor, Isolation, Manifest, Memory, Shape, Template, files,
};
use serde::Deserialize;
use tokio::task::spawn_blocking;

pub use self::criu::{Criu, PROBE_COMMAND};
use self::supervisor::Supervisor;
pub use self::supervisor::Unsavable;
use crate::machine::restore_folder;
use crate::spec::in_template;
use crate::{BootFiles, MachineSpec, Runtime, State, Vm};

pub(crate) const NAME: &str = Isolation::CONTAINER_RUNTIME;
/// The version of our set of mounts, which checkpoints refer to.
const MACHINE: &str = "namespaces/1";
/// The memory allowed for the supervisor and the agent.
const MEMORY_OVERHEAD_BYTES: u64 = 8 << 20;
const BLANK: &str = "blank.raw";
/// Rises when disks are formatted differently, so that the cache's old ones are not used.
const BLANK_VERSION: u32 = 2;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerSettings {
    /// The host uid and gid of the first container's root.
    pub first_id: u32,
    /// The `sources.list` line to download CRIU from. If it is empty, containers run without CRIU.
    pub criu_source: String,
}

impl Default for ContainerSettings {
    fn default() -> Self {
        Self {
            // Above subordinate ids, with room for 12,000 containers below `first_uid`.
            first_id: 1 << 30,
            criu_source: "deb http://deb.debian.org/debian forky main".into(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Container {
    hypervisor: Hypervisor,
    root: PathBuf,
    slots: Containers,
    /// The size of the blank disk that slots have.
    disk_mib: u32,
    saving: Result<(), String>,
    cache: Cache,
    layers: Arc<Layers>,
}

pub(crate) fn control(jailed: Jailed) -> Vm {
    Vm { jailed, monitor: Box::new(Supervisor::default()) }
}

/// Whether a template needs a checkpoint. The `base` template's ready command doesn't count: it
/// only reads files ahead, and the host has those cached anyway.
fn is_warm(manifest: &Manifest) -> bool {
    let recipe = &manifest.recipe;
    recipe.start.is_some() || recipe.ready.as_ref().is_some_and(|ready| ready != BASE.ready)
}

fn limits(shape: Shape) -> Limits {
    Limits {
        memory_bytes: shape.memory_bytes() + MEMORY_OVERHEAD_BYTES,
        millicores: shape.cpus * 1000,
        // This leaves the agent some threads even when both root and one other user have reached
        // their limits.
        threads: 2 * USER_THREADS + 256,
    }
}

/// Returns the path of a cached, empty disk image. Blocks while it is formatted, the first time.
fn blank_disk(cache: &Cache, mib: u32) -> Result<PathBuf> {
    let create = |entry: &Path, _: &Path| {
        pmem_base::create_disk(&entry.join(BLANK), u64::from(mib) << 20, pmem_base::Growth::Never)
    };
    Ok(cache.entry(&format!("blank-disk-{BLANK_VERSION}-{mib}"), create)?.join(BLANK))
}

impl Container {
    /// Blocks while CRIU is probed and, the first time, downloaded.
    pub fn open(
        cache: &Cache,
        settings: &ContainerSettings,
        disk_mib: u32,
        cpu: Vec<String>,
    ) -> Result<Self> {
        let (criu, saving) = match Criu::get(cache, &settings.criu_source) {
            Ok(criu) => (criu, Ok(())),
            Err(error) => {
                tracing::warn!("containers can't be paused, forked or kept warm: {error:#}");
                let tree = cache.entry("no-criu", |_, _| Ok(()))?;
                let why = "containers need CRIU to save memory, and it does not work on this \
                           server; `sandboxd doctor` there says why";
                (Criu { tree, version: "0".into(), kdat: Vec::new() }, Err(why.into()))
            }
        };
        Ok(Self {
            hypervisor: Hypervisor {
                name: NAME.into(),
                version: criu.version,
                machine: MACHINE.into(),
                kvm: false,
                cpu,
                cpuid: Default::default(),
                patches: Vec::new(),
            },
            root: criu.tree,
            slots: Containers {
                first_id: settings.first_id,
                blank_disk: blank_disk(cache, disk_mib)?,
                criu_kdat: criu.kdat,
            },
            disk_mib,
            saving,
            cache: cache.clone(),
            layers: Arc::default(),
        })
    }

    /// Writes the container's disk to the slot. Returns false, and writes nothing, if the slot's
    /// own blank disk will do.
    async fn write_disk(&self, slot: &ReadySlot, machine: &MachineSpec) -> Result<bool> {
        let (template, snapshot) = (machine.template.clone(), machine.disk.clone());
        let (manifest, cache) = (&template.manifest, self.cache.clone());
        let has_files = snapshot.as_ref().is_some_and(|it| it.disk_layers() > 0)
            || match File::open(template.folder.join(&manifest.disk.file)) {
                // The template is still being built, and has no disk yet.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => false,
                disk => !pmem_base::sparse::data(&disk?)?.is_empty(),
            };
        let mib = manifest.shape.disk_mib;
        if !has_files && mib == self.disk_mib {
            return Ok(false);
        }
        let path = slot.folder().join(DISK_FILE);
        let raw = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        let write = move || match has_files {
            true => template.write_disk(snapshot.as_deref(), &raw),
            false => Ok(pmem_base::sparse::copy(&File::open(blank_disk(&cache, mib)?)?, &raw)?),
        };
        spawn_blocking(write).await?.map(|()| true)
    }

    /// Uses a blocking thread only for a layer's first mount, to keep the hop off most starts.
    async fn mount_layer(&self, path: PathBuf, height: usize) -> Result<Mount> {
        if self.layers.is_ready(&path) {
            return self.layers.mount(&path, height);
        }
        let layers = self.layers.clone();
        spawn_blocking(move || layers.mount(&path, height)).await?
    }

    async fn launch(
        &self,
        slot: ReadySlot,
        machine: &MachineSpec,
        supervisor: Supervisor,
    ) -> Result<Vm> {
        let (template, manifest) = (&machine.template, &machine.template.manifest);
        let has_disk =
            self.write_disk(&slot, machine).await.context("creating the sandbox's disk")?;
        let mut mounts = vec![Mount::shared(&template.folder, inside::TEMPLATE.into())?];
        for (height, name) in manifest.layers.iter().enumerate() {
            let copy = machine.replacements.iter().find(|(original, _)| original == name);
            let path = copy.map_or_else(|| template.folder.join(name), |(_, it)| it.path.clone());
            mounts.push(self.mount_layer(path, height).await?);
        }
        let checkpoint = match machine.state.clone() {
            State::Template => is_warm(manifest).then(|| in_template(files::STATE)),
            State::Off => None,
            State::Saved(memory) => {
                let (folder, path) = restore_folder(&slot)?;
                let unpack = move || {
                    CheckpointStream::unpack(&memory, |it| folder.create_file(it)).map(|()| folder)
                };
                mounts.push(spawn_blocking(unpack).await??);
                Some(path)
            }
        };
        if checkpoint.is_some() {
            self.saving.clone().map_err(anyhow::Error::msg)?;
        }
        let shape = manifest.shape;
        let start = Start {
            layers: manifest.layers.len(),
            cpus: shape.cpus,
            memory_bytes: shape.memory_bytes(),
            has_disk,
            checkpoint,
            buildah_images: manifest.buildah_images.clone(),
        };
        let jailed = slot.launch_container(start, mounts, limits(shape)).await?;
        let vm = Vm { jailed, monitor: Box::new(supervisor) };
        // The supervisor answers once the agent listens.
        vm.watching(vm.is_running()).await?;
        Ok(vm)
    }
}

#[async_trait]
impl Runtime for Container {
    fn hypervisor(&self) -> &Hypervisor {
        &self.hypervisor
    }

    fn root(&self) -> &Path {
        &self.root
    }

    fn containers(&self) -> Option<Containers> {
        Some(self.slots.clone())
    }

    fn check_saving(&self) -> Result<(), String> {
        crate::sysctl::check_ptrace_scope().and(self.saving.clone())
    }

    fn prepare_boot(&self, slot: &ReadySlot, manifest: &Manifest) -> Result<BootFiles> {
        if is_warm(manifest) {
            let refusal = self.saving.clone().map_err(anyhow::Error::msg);
            refusal.context("this template has a start or a ready command")?;
        }
        create_open_dir(&slot.folder().join(files::STATE))?;
        slot.create_file(files::MEMORY)?.set_len(manifest.shape.memory_bytes())?;
        Ok(BootFiles(vec![manifest.disk.file.clone(), files::STATE.into(), files::MEMORY.into()]))
    }

    fn release_removed(&self) {
        self.layers.release_removed();
    }

    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        let machine = MachineSpec { state: State::Off, ..MachineSpec::of(template.clone().into()) };
        self.launch(slot, &machine, Supervisor::for_template(template)).await
    }

    fn adapt_state(&self, template: &Template) -> Result<()> {
        let manifest = &template.manifest;
        if !is_warm(manifest) || manifest.memory == Memory::Copy {
            return Ok(());
        }
        // A template that is built on top of the interpreter has more than its two layers.
        let is_stock =
            manifest.layers.len() == 2 && manifest.recipe.warm_up.as_deref() == INTERPRETER.warm_up;
        let trust = if is_stock { Trust::StockPackages } else { Trust::StandardLibrary };
        let (state, pages) =
            (template.folder.join(files::STATE), template.folder.join(files::PAGES));
        share_pages(&state, &pages, trust).context("sharing the checkpoint's pages")?;
        // CRIU opens the new files as the container's root.
        template.seal()
    }

    async fn start(&self, slot: ReadySlot, machine: &MachineSpec) -> Result<Vm> {
        self.launch(slot, machine, Supervisor::default()).await
    }
}
