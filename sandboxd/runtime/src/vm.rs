//! A running VMM.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use guest_protocol::Shutdown;
use sandboxd_jail::{Jailed, inside};
use sandboxd_snapshot::{GuestRam, Hypervisor, Ram, Shape, Template, Written};
use tokio::io::BufReader;
use tokio::net::UnixStream;

use crate::spec::{OVERLAY, longest_overlay};
use crate::state_folder::StateFolder;

const HYPERVISOR_FILE: &str = "hypervisor.json";
/// How long to wait for a VMM to die, once its control socket has failed.
const DEATH_GRACE: Duration = Duration::from_millis(300);

/// A hypervisor's own API. Its replies are as hostile as the guest that may have taken it over.
#[async_trait]
pub(crate) trait Monitor: std::fmt::Debug + Send + Sync {
    fn runtime(&self) -> &'static str;
    async fn pause(&self, vmm: &Jailed) -> Result<()>;
    async fn resume(&self, vmm: &Jailed) -> Result<()>;
    async fn save(&self, vmm: &Jailed, folder: &str) -> Result<()>;
    async fn save_memory(&self, vmm: &Jailed, shape: Shape) -> Result<SavedState>;
    async fn is_running(&self, vmm: &Jailed) -> Result<bool>;

    async fn written(&self, vmm: &Jailed) -> Result<Written> {
        Ok(Written::Overlay(vmm.folder().join(OVERLAY)))
    }

    async fn export(&self, _vmm: &Jailed) -> Result<Option<BufReader<UnixStream>>> {
        Ok(None)
    }

    /// Rewords a last error that would mislead.
    fn explain(&self, errors: String) -> String {
        errors
    }
}

/// A paused guest's memory, which stays valid until it runs again, and the rest of its state.
pub type SavedState = (Box<dyn Ram + Send>, Vec<u8>);

/// A VMM's guest memory, which is read where it lies, and the folder to which it saves all else.
pub(crate) fn open_for_saving(vmm: &Jailed, shape: Shape) -> Result<(Box<GuestRam>, StateFolder)> {
    let ram = GuestRam::of(vmm.pid(), inside::TEMPLATE, shape.memory_bytes())?;
    let folder = StateFolder::open(vmm).context("opening the VMM's folder for its state")?;
    Ok((ram.into(), folder))
}

/// Dropping this kills the VM. No call has a time limit of its own, and each may be cancelled.
#[derive(Debug)]
pub struct Vm {
    pub jailed: Jailed,
    pub(crate) monitor: Box<dyn Monitor>,
}

impl Vm {
    /// The name by which [`crate::adopt`] takes it.
    pub fn runtime(&self) -> &'static str {
        self.monitor.runtime()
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

    /// Of a paused clone.
    pub async fn save_memory(&self, shape: Shape) -> Result<SavedState> {
        self.watching(self.monitor.save_memory(&self.jailed, shape))
            .await
            .context("saving its state")
    }

    /// For a VM that was not started from its template's own state. The note outlives the daemon,
    /// whose successor may have another hypervisor.
    pub fn note_hypervisor(&self, hypervisor: &Hypervisor) -> Result<()> {
        Ok(std::fs::write(
            self.jailed.folder().join(HYPERVISOR_FILE),
            serde_json::to_vec(hypervisor)?,
        )?)
    }

    /// The machine that it runs on.
    pub fn hypervisor(&self, template: &Template) -> Result<Hypervisor> {
        match std::fs::read(self.jailed.folder().join(HYPERVISOR_FILE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Ok(template.manifest.hypervisor.clone())
            }
            note => Ok(serde_json::from_slice(&note?)?),
        }
    }

    pub(crate) fn ram(&self, shape: Shape) -> Result<GuestRam> {
        GuestRam::of(self.jailed.pid(), inside::TEMPLATE, shape.memory_bytes())
    }

    /// Where the host sees a paused clone's own disk. Its memory is saved first, if at all.
    pub async fn written(&self) -> Result<Written> {
        self.watching(self.monitor.written(&self.jailed)).await
    }

    /// Pauses it, and returns a tar of what its disk has over the layers. With none, it runs on,
    /// and the agent has that. The tar is whole only if [`Self::is_running`] answers afterwards.
    pub async fn export(&self) -> Result<Option<BufReader<UnixStream>>> {
        self.watching(self.monitor.export(&self.jailed)).await
    }

    /// Asks the VMM, not the guest. After an error of KVM's, a VMM may live on with its VM stopped.
    pub async fn is_running(&self) -> Result<bool> {
        self.monitor.is_running(&self.jailed).await
    }

    /// What the guest has done to itself, by its own word.
    pub fn shutdown(&self) -> Option<Shutdown> {
        Shutdown::on_console(&self.jailed.console())
    }

    pub fn has_panicked(&self) -> bool {
        self.jailed.console().contains("Kernel panic")
    }

    /// How much its overlay may still grow before it needs a new one. A container has none.
    pub fn overlay_room(&self, disk_bytes: u64) -> Option<u64> {
        let length = self.jailed.folder().join(OVERLAY).metadata().ok()?.len();
        Some(longest_overlay(disk_bytes).saturating_sub(length))
    }

    /// Runs `work`. If the VMM dies first, or is why it failed, the error says so.
    pub async fn watching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let fate = tokio::select! {
            fate = self.jailed.exited() => fate,
            result = work => match result {
                Ok(value) => return Ok(value),
                Err(error) => tokio::time::timeout(DEATH_GRACE, self.jailed.exited()).await.map_err(|_| error)?,
            },
        };
        Err(anyhow!("the VMM {fate}{}", self.log_tail()))
    }

    /// What the VMM and the guest's console last said, ready to append to a sentence.
    pub fn log_tail(&self) -> String {
        let errors = self.monitor.explain(self.jailed.errors());
        let logs = [("it said", errors), ("the guest said", self.jailed.console())];
        logs.iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(who, text)| format!("; {who}: {text}"))
            .collect()
    }
}
