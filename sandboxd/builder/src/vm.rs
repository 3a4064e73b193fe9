//! The VM in which a build's steps run. It boots from the parent's layers and the last step's disk.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::Copy;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use sandboxd_admission::SaveTurn;
use sandboxd_common::{Error, Stopwatch};
use sandboxd_machine::{BOOT_TIMEOUT, Machine, OnLine, Script};
use sandboxd_net::egress::Attachment;
use sandboxd_oci::{Kind, UnpackLimits, unpack};
use sandboxd_runtime::{DISK_PATHS, MachineSpec, State};
use sandboxd_snapshot::{
    Defaults, Draft, GuestRam, Manifest, Memory, Snapshot, SnapshotStore, Source, Template,
};
use sandboxd_templates::Templates;
use tokio::fs;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

/// Its fields are dropped in this order: the egress sockets must go before the slot does.
#[derive(Debug)]
pub struct BuildVm {
    _egress: Attachment,
    machine: Machine,
    template: Arc<Template>,
}

impl BuildVm {
    pub async fn boot(
        templates: &Templates,
        manifest: Manifest,
        layers: Vec<PathBuf>,
        empty_disk: &Path,
        disk: Option<Arc<Snapshot>>,
    ) -> Result<Self> {
        // No memory is saved, so none need lie in a file.
        let launcher = &templates.build_launcher;
        let hypervisor = launcher.hypervisor().clone();
        let manifest = Manifest { memory: Memory::Copy, hypervisor, ..manifest };
        let template = templates.draft(manifest, layers).await?;
        fs::set_permissions(empty_disk, Permissions::from_mode(0o444)).await?;
        fs::hard_link(empty_disk, template.folder.join(&template.manifest.disk.file)).await?;
        let spec = MachineSpec { disk, state: State::Off, ..MachineSpec::of(template.clone()) };
        let boot =
            async { timeout(BOOT_TIMEOUT, launcher.start(&spec, &mut Stopwatch::start())).await? };
        let machine = boot.await.context("booting the build's VM")?.into_machine();
        let _egress = launcher.attach_for_build(&machine).await?;
        Ok(Self { _egress, machine, template })
    }

    /// It has the VM's disk.
    pub fn folder(&self) -> PathBuf {
        self.machine.vm.jailed.folder()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.machine.vm.disk().bytes()
    }

    pub async fn run(
        &self,
        defaults: &Defaults,
        script: Script<'_>,
        on_line: OnLine<'_>,
    ) -> Result<()> {
        let session = self.machine.session(&mut self.machine.control().await?, defaults).await?;
        self.machine.vm.watching(session.run(Script { sweep: true, ..script }, on_line)).await
    }

    /// Unpacks a tar in the guest. With no tar, it only makes the destination, as a folder.
    pub async fn copy(&self, copy: &Copy, tar: Option<&Path>) -> Result<()> {
        let file = fs::File::open(tar.unwrap_or(Path::new("/dev/null"))).await?;
        let frames = ReaderStream::with_capacity(file, 256 << 10).map_ok(Frame::data).err_into();
        let mut control = self.machine.control().await?;
        self.machine.vm.watching(control.copy(copy, StreamBody::new(frames).boxed_unsync())).await
    }

    /// Saves the disk as a snapshot. `parent` is the one that it booted from, or saved last.
    /// `turn` is awaited once the guest is stopped, so that a slow guest can't hold it.
    pub async fn save_disk(
        &self,
        snapshot_store: Arc<SnapshotStore>,
        parent: Option<Arc<Snapshot>>,
        turn: impl Future<Output = Result<SaveTurn, Error>>,
    ) -> Result<Arc<Snapshot>> {
        let (vm, mut control) = (&self.machine.vm, self.machine.control().await?);
        vm.watching(control.quiesce(true)).await?;
        vm.pause().await?;
        let template = self.template.clone();
        let source = Source::<GuestRam> {
            build: template.id(),
            template,
            parent,
            written: vm.written().await?,
            paths: DISK_PATHS,
            memory: None,
        };
        let turn = turn.await?;
        let snapshot =
            spawn_blocking(move || Draft::read(snapshot_store, source)?.commit()).await??;
        drop(turn);
        vm.resume().await?;
        self.machine.session(&mut control, &self.template.manifest.defaults).await?;
        Ok(snapshot)
    }

    /// Fills `tree` with what the steps have changed. A VM packs that itself, since we never read
    /// its file system.
    pub async fn export(&self, tree: &Path, mut room: UnpackLimits) -> Result<()> {
        let mut control = self.machine.control().await?;
        let export = async {
            if let Some(tar) = self.machine.vm.export().await? {
                let chunks = ReaderStream::with_capacity(tar, 256 << 10).err_into().boxed();
                unpack(Kind::Overlay, chunks, tree, &mut room).await?;
                return self.machine.vm.is_running().await.map(drop);
            }
            let chunks = control.layer().await?.into_data_stream().err_into().boxed();
            unpack(Kind::Overlay, chunks, tree, &mut room).await
        };
        self.machine.vm.watching(export).await
    }
}
