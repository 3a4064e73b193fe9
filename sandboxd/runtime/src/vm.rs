//! A running VMM.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use guest_protocol::Shutdown;
use sandboxd_jail::{Jailed, inside};
use sandboxd_snapshot::{GuestRam, Hypervisor, Isolation, Ram, Shape, Template, Written, files};
use tokio::io::BufReader;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::spec::{OVERLAY, in_template, longest_overlay};
use crate::state_folder::StateFolder;

const HYPERVISOR_FILE: &str = "hypervisor.json";
/// How long to wait for a VMM to die, once its control socket has failed.
const DEATH_GRACE: Duration = Duration::from_millis(300);

/// A hypervisor's control API. Its replies are untrusted, because the guest may have taken over the
/// VMM.
#[async_trait]
pub(crate) trait Monitor: std::fmt::Debug + Send + Sync {
    fn runtime(&self) -> &'static str;
    /// The name of the disk's file in the slot, and its kind.
    fn disk(&self) -> (&'static str, DiskKind);
    async fn pause(&self, vmm: &Jailed) -> Result<()>;
    async fn resume(&self, vmm: &Jailed) -> Result<()>;
    async fn save(&self, vmm: &Jailed, folder: &str) -> Result<()>;
    async fn save_memory(&self, vmm: &Jailed, shape: Shape) -> Result<SavedState>;
    async fn is_running(&self, vmm: &Jailed) -> Result<bool>;

    async fn retry_writes(&self, _vmm: &Jailed) -> Result<bool> {
        Ok(false)
    }

    async fn written(&self, vmm: &Jailed) -> Result<Written> {
        Ok(Written::Overlay(vmm.folder().join(OVERLAY)))
    }

    async fn export(&self, _vmm: &Jailed) -> Result<Option<BufReader<UnixStream>>> {
        Ok(None)
    }

    /// Rewords the VMM's error output where it would mislead.
    fn explain(&self, errors: String) -> String {
        errors
    }
}

/// A paused guest's memory, which stays valid until it runs again, and the rest of its state.
pub type SavedState = (Box<dyn Ram + Send>, Vec<u8>);

/// Opens what a snapshot needs of a VMM: the guest's memory, which is read in place, and the folder
/// to which the VMM saves the rest.
pub(crate) fn open_for_saving(vmm: &Jailed, shape: Shape) -> Result<(Box<GuestRam>, StateFolder)> {
    let ram = GuestRam::of(vmm.pid(), inside::TEMPLATE, shape.memory_bytes())?;
    let folder = StateFolder::open(vmm).context("opening the VMM's folder for its state")?;
    Ok((ram.into(), folder))
}

#[derive(Clone, Debug)]
pub struct DiskFile {
    pub path: PathBuf,
    pub kind: DiskKind,
}

impl DiskFile {
    /// What it takes of the data folder, without the space that is allocated past its end.
    pub fn bytes(&self) -> u64 {
        self.written_and_allocated_bytes().0
    }

    pub fn written_and_allocated_bytes(&self) -> (u64, u64) {
        let (length, blocks) = self.path.metadata().map_or((0, 0), |it| (it.len(), it.blocks()));
        (length.min(blocks * 512), blocks * 512)
    }
}

/// What it takes to keep a full host disk from damaging a guest's file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskKind {
    /// Nothing, since the VMM stops its VM until there is room.
    Waiting,
    /// The file grows only at its end, where space can be allocated in advance.
    Appended,
    /// The host has mounted it, and writes its page cache to any part of the file later.
    Mounted,
}

/// A running VM, which is killed when this is dropped. No method has its own timeout, and each is
/// safe to cancel.
#[derive(Debug)]
pub struct Vm {
    pub jailed: Jailed,
    pub(crate) monitor: Box<dyn Monitor>,
}

impl Vm {
    /// The runtime's name, as [`crate::adopt`] expects it.
    pub fn runtime(&self) -> &'static str {
        self.monitor.runtime()
    }

    pub fn is_container(&self) -> bool {
        self.runtime() == Isolation::CONTAINER_RUNTIME
    }

    pub async fn pause(&self) -> Result<()> {
        self.watching(self.monitor.pause(&self.jailed)).await.context("pausing the VM")
    }

    pub async fn resume(&self) -> Result<()> {
        self.watching(self.monitor.resume(&self.jailed)).await.context("resuming the VM")
    }

    /// Writes a paused VM's state to the slot's state folder. Memory that lies in a file is left
    /// out.
    pub async fn save(&self) -> Result<()> {
        let folder = crate::spec::in_slot(crate::BootFiles::STATE);
        self.watching(self.monitor.save(&self.jailed, &folder)).await.context("saving the VM")
    }

    /// Saves a paused clone's device state, and returns it with a handle to the clone's memory.
    pub async fn save_memory(&self, shape: Shape) -> Result<SavedState> {
        self.watching(self.monitor.save_memory(&self.jailed, shape))
            .await
            .context("saving its state")
    }

    /// Records the hypervisor of a VM that was not started from its template's own state. The
    /// record is a file in the slot, because the next daemon may use another hypervisor.
    pub fn note_hypervisor(&self, hypervisor: &Hypervisor) -> Result<()> {
        Ok(std::fs::write(
            self.jailed.folder().join(HYPERVISOR_FILE),
            serde_json::to_vec(hypervisor)?,
        )?)
    }

    /// The hypervisor that this VM runs on.
    pub fn hypervisor(&self, template: &Template) -> Result<Hypervisor> {
        match std::fs::read(self.jailed.folder().join(HYPERVISOR_FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Ok(template.manifest.hypervisor.clone())
            }
            note => Ok(serde_json::from_slice(&note?)?),
        }
    }

    /// Makes the VMM map the template's layers, if they are partitions of one device. The guest
    /// must not have read them since the VMM started.
    pub async fn map_layers(&self, template: &Arc<Template>) -> Result<()> {
        if template.manifest.layer_device_mib.is_none() {
            return Ok(());
        }
        let (pid, template) = (self.jailed.pid(), template.clone());
        let map = move || {
            let paths = template.manifest.layers.iter().map(|name| in_template(name));
            let layers: Vec<_> = paths.zip(template.layer_lengths()?).collect();
            sandboxd_swap::map_over(pid, &in_template(files::LAYER_DEVICE), &layers)
        };
        self.trace(map).await.context("giving the VMM its layers")
    }

    /// Runs a tracer of the VMM on a thread that then ends, which kills a VMM that it has not let go.
    pub(crate) async fn trace(
        &self,
        tracer: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (done, traced) = oneshot::channel();
        std::thread::Builder::new().spawn(move || done.send(tracer()))?;
        self.watching(async { traced.await? }).await
    }

    pub(crate) fn ram(&self, shape: Shape) -> Result<GuestRam> {
        GuestRam::of(self.jailed.pid(), inside::TEMPLATE, shape.memory_bytes())
    }

    /// About the most that a snapshot of its memory stores. `with_packs` adds the pages that it maps
    /// from earlier snapshots.
    pub async fn unsaved_bytes(&self, shape: Shape, with_packs: bool) -> u64 {
        let jail = self.jailed.handle();
        let count = move || {
            let ram = GuestRam::of(jail.pid(), inside::TEMPLATE, shape.memory_bytes()).ok()?;
            ram.unsaved_bytes(with_packs).ok()
        };
        // A VMM's own memory is not saved, so this counts only the guest's where it can.
        let counted = if self.is_container() { None } else { spawn_blocking(count).await.ok() };
        counted.flatten().unwrap_or_else(|| self.jailed.meter().held_bytes())
    }

    /// The host's path of a paused clone's writable disk. If the memory is to be saved too, save it
    /// first.
    pub async fn written(&self) -> Result<Written> {
        self.watching(self.monitor.written(&self.jailed)).await
    }

    /// Pauses a container, and returns a tar of the files that differ from its layers. The tar is
    /// complete only if [`Self::is_running`] still succeeds afterwards.
    ///
    /// For a VM this returns `None` and leaves it running: the guest's agent provides the tar
    /// instead.
    pub async fn export(&self) -> Result<Option<BufReader<UnixStream>>> {
        self.watching(self.monitor.export(&self.jailed)).await
    }

    /// Asks the VMM, not the guest. After a KVM error, a VMM may stay alive with its VM stopped.
    pub async fn is_running(&self) -> Result<bool> {
        self.monitor.is_running(&self.jailed).await
    }

    /// Resumes a VM that has stopped because the host's disk was full, and returns whether it had.
    pub async fn retry_writes(&self) -> Result<bool> {
        self.monitor.retry_writes(&self.jailed).await
    }

    /// The file that takes what its guest writes.
    pub fn disk(&self) -> DiskFile {
        let (name, kind) = self.monitor.disk();
        DiskFile { path: self.jailed.folder().join(name), kind }
    }

    /// The shutdown that the guest has announced on its console, if any.
    pub fn shutdown(&self) -> Option<Shutdown> {
        Shutdown::on_console(&self.jailed.console())
    }

    pub fn has_panicked(&self) -> bool {
        self.jailed.console().contains("Kernel panic")
    }

    /// How many bytes the overlay may still grow before the VM needs a new one, or `None` for a
    /// container.
    pub fn overlay_room(&self, disk_bytes: u64) -> Option<u64> {
        let length = self.jailed.folder().join(OVERLAY).metadata().ok()?.len();
        Some(longest_overlay(disk_bytes).saturating_sub(length))
    }

    /// Runs `work` while watching the VMM. If the VMM dies first, or its death made `work` fail,
    /// the error says so.
    pub async fn watching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let exit_reason = tokio::select! {
            exit_reason = self.jailed.exited() => exit_reason,
            result = work => match result {
                Ok(value) => return Ok(value),
                Err(error) => tokio::time::timeout(DEATH_GRACE, self.jailed.exited()).await.map_err(|_| error)?,
            },
        };
        Err(anyhow!("the VMM {exit_reason}{}", self.log_tail()))
    }

    /// The last output of the VMM and of the guest's console, formatted to be appended to an error
    /// message.
    pub fn log_tail(&self) -> String {
        let errors = self.monitor.explain(self.jailed.errors());
        let logs = [("it said", errors), ("the guest said", self.jailed.console())];
        logs.iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(who, text)| format!("; {who}: {text}"))
            .collect()
    }
}
