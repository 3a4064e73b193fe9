//! What a sandbox's task needs of a VM. The crate `driver` does it with real VMs, and the
//! simulations with fake ones.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use sandboxd_artifacts::{LoadedTemplate, OpenSnapshot};
use sandboxd_common::{Result, Stopwatch};
use sandboxd_machine::Guest;
use sandboxd_snapshot::Template;
use sandboxd_store::{Keep, SandboxRecord, SandboxSpec};

use crate::steps::Hold;

#[derive(Clone, Debug)]
pub enum StartSource {
    Template(Arc<LoadedTemplate>),
    Snapshot(OpenSnapshot, RestoreMode),
}

impl StartSource {
    pub fn template(&self) -> &Arc<Template> {
        match self {
            Self::Template(loaded) => &loaded.template,
            Self::Snapshot(snapshot, _) => &snapshot.template,
        }
    }
}

/// How a VM gets those of a snapshot's pages that it can't map where they are stored.
/// A VM always boots from a snapshot that has no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestoreMode {
    /// They are copied.
    Private,
    /// It maps one image of the whole memory, which pays when several VMs start from it.
    Shared,
    /// It ignores the memory, and boots from the disk.
    Boot,
    /// It boots, but only so that its files can be read, and starts no services.
    ReadFiles,
}

#[derive(Debug)]
pub struct Started {
    pub vm: Box<dyn Vm>,
    /// These two are for the log and the metrics.
    pub kind: &'static str,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Save {
    /// The guest gets this long to flush its disk first, and at most `limits.hung_seconds`.
    Quiesced(Keep, Duration),
    /// The disk as a power cut would leave it, which needs no help from the guest.
    CrashConsistent,
}

impl Save {
    pub fn keep(self) -> Keep {
        match self {
            Self::Quiesced(keep, _) => keep,
            Self::CrashConsistent => Keep::Disk,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AfterSave {
    Run,
    StayPaused,
}

/// Something about a VM that its sandbox must act on.
#[derive(Debug)]
pub enum Observation {
    /// It is dead, hung or powered off. This has the cause for the metrics, and the reason.
    Lost(&'static str, String),
    Rebooted,
    /// A snapshot may have left it paused, so [`Vm::unpause`] is due.
    MayBePaused,
    /// Its disk's overlay is about as long as its VMM can address.
    OverlayFull,
    /// It is idle, and its checkpoints would be much quicker with a new overlay.
    OverlayLarge,
    Idle,
}

#[async_trait]
pub trait Driver: Debug + Send + Sync {
    /// Starts a VM with the sandbox's identity, and writes its slot, template and base snapshot
    /// into `record`. Committing that is up to the caller. `fault` is what ended the sandbox's last
    /// VM, if that was not its owner's doing.
    async fn start(
        &self,
        source: &StartSource,
        record: &mut SandboxRecord,
        fault: Option<&str>,
        watch: &mut Stopwatch,
    ) -> Result<Started>;

    /// Fails if no sandbox could run as `spec` asks.
    fn check(&self, spec: &SandboxSpec) -> Result<()>;
}

/// A sandbox's running VM. Dropping it kills the VM and deletes its disk.
#[async_trait]
pub trait Vm: Debug + Send + Sync {
    /// What requests use to reach the guest. A fake VM has none.
    fn guest(&self) -> Option<Arc<Guest>>;

    /// Watches the VM until there is something to act on. It may be cancelled at any time.
    async fn watch(&mut self, record: &SandboxRecord) -> Observation;

    /// Takes a snapshot that would survive a power cut. After a failure, the VM runs on.
    async fn save(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        after: AfterSave,
    ) -> Result<OpenSnapshot>;

    /// Takes a snapshot for the sandbox's history. It drops `hold` once the guest runs again, which
    /// may be before the snapshot is synced.
    async fn checkpoint(
        &mut self,
        record: &SandboxRecord,
        save: Save,
        _hold: Hold,
    ) -> Result<OpenSnapshot> {
        self.save(record, save, AfterSave::Run).await
    }

    /// Names the newest snapshot of this VM that a history keeps, for later ones to build on.
    fn set_last_checkpoint(&mut self, _snapshot: &str) {}

    /// Lets the VM run again after a snapshot. If that fails, [`Self::watch`] reports it.
    async fn unpause(&mut self);

    /// Applies a change of the sandbox's spec.
    async fn reconfigure(&mut self, old: &SandboxSpec, new: &SandboxRecord) -> Result<()>;

    /// Whether no request holds the guest, and it has done nothing since it was last looked at.
    fn is_idle(&mut self) -> bool;

    /// Whether the guest has said that it reboots or powers off.
    fn has_shut_down(&self) -> bool;

    /// Kills the VM at once, but leaves its connections open until [`Self::stop`].
    fn kill(&self);

    /// Kills the VM, and keeps its disk.
    async fn stop(self: Box<Self>) -> Box<dyn StoppedVm>;

    /// Lets the VM run on, for the next daemon to adopt.
    fn detach(self: Box<Self>);
}

/// The disk of a VM that is gone. It stays until it is discarded, and if this is only dropped, the
/// next daemon finds it.
#[async_trait]
pub trait StoppedVm: Debug + Send + Sync {
    /// Whether this is the sandbox's latest disk, by its row.
    fn is_needed_by(&self, record: &SandboxRecord) -> bool;

    async fn save_disk(&self, record: &SandboxRecord) -> Result<OpenSnapshot>;

    fn discard(self: Box<Self>);
}
