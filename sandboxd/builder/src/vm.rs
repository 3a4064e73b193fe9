//! The VM in which a build's steps run. It boots from the parent's layers and the last step's disk.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use guest_protocol::Copy;
use http_body_util::BodyExt;
use sandboxd_admission::SaveTurn;
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_common::{Error, Stopwatch};
use sandboxd_machine::{BOOT_TIMEOUT, Control, Launcher, Machine, OnLine, Script, Session};
use sandboxd_net::egress::Attachment;
use sandboxd_oci::Chunks;
use sandboxd_runtime::{DISK_PATHS, MachineSpec, State};
use sandboxd_snapshot::{
    Defaults, Draft, GuestRam, Isolation, Manifest, Memory, Recipe, Shape, Snapshot, SnapshotStore,
    Source, Template,
};
use sandboxd_templates::Templates;
use tokio::fs;
use tokio::io::AsyncRead;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use crate::log::Log;
use crate::operator::{self, OperatorSettings};
use crate::scope::Scope;
use crate::tools::BuildTools;

/// Its fields are dropped in this order: the egress sockets must go before the slot does.
#[derive(Debug)]
pub struct BuildVm {
    _egress: Attachment,
    machine: Machine,
    template: Arc<Template>,
    /// The operator's, which a step's own take precedence over.
    pub env: BTreeMap<String, String>,
    /// Whether it has [`operator::FOLDER`].
    pub has_operators_files: bool,
}

impl BuildVm {
    /// Describes a build's VM, which has no other variables or users than its steps'.
    pub fn manifest(templates: &Templates, shape: Shape, layers: usize) -> Manifest {
        let defaults = Scope::default().for_sandboxes();
        let usual = templates.build_launcher.manifest(shape, layers, defaults, Recipe::default());
        // No memory is saved, so none need lie in a file.
        Manifest { memory: Memory::Copy, ..usual }
    }

    pub async fn boot(
        BuildTools { templates, settings, .. }: &BuildTools,
        team: &sandboxd_store::TeamId,
        manifest: Manifest,
        layers: Vec<PathBuf>,
        empty_disk: &Path,
        disk: Option<Arc<Snapshot>>,
    ) -> Result<Self> {
        let launcher = &templates.build_launcher;
        let OperatorSettings { env, files } = OperatorSettings::read(settings).await?;
        let template = templates.draft(manifest, layers).await?;
        fs::set_permissions(empty_disk, Permissions::from_mode(0o444)).await?;
        fs::hard_link(empty_disk, template.folder.join(&template.manifest.disk.file)).await?;
        let spec = MachineSpec { disk, state: State::Off, ..MachineSpec::of(template.clone()) };
        let machine = start(launcher, &spec).await?;
        let _egress = launcher.attach_for_build(Some(team), &machine).await?;
        let vm = Self { _egress, machine, template, env, has_operators_files: files.is_some() };
        if let Some(files) = files {
            vm.copy(&Copy::all_to(operator::FOLDER), files.finish()?).await?;
        }
        Ok(vm)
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
        let session = self.session(defaults).await?;
        self.machine.vm.watching(session.run(Script { sweep: true, ..script }, on_line)).await
    }

    /// It lasts until the next one, or until the disk is saved.
    pub async fn session(&self, defaults: &Defaults) -> Result<Session> {
        let env = self.env.clone().into_iter().chain(defaults.env.clone()).collect();
        let defaults = Defaults { env, ..defaults.clone() };
        self.machine.session(&mut self.machine.control().await?, &defaults).await
    }

    /// Unpacks a tar in the guest. If that is empty, it only makes the destination, as a folder.
    pub async fn copy(&self, copy: &Copy, tar: impl AsyncRead + Send + 'static) -> Result<()> {
        let mut control = self.machine.control().await?;
        self.machine.vm.watching(control.copy(copy, tar)).await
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

    pub fn machine(&self) -> &Machine {
        &self.machine
    }
}

/// Starts a snapshot's guest for [`export`]. It gets neither an identity nor a network, so the
/// processes that it was saved with stay frozen.
pub async fn start_snapshot(
    launcher: &Launcher,
    OpenSnapshot { snapshot, template, .. }: OpenSnapshot,
    log: &Log,
) -> Result<Machine> {
    let isolation = template.manifest.hypervisor.isolation();
    let disk = Some(snapshot.clone());
    let memory = spawn_blocking(move || snapshot.check_disk().and_then(|()| snapshot.memory()));
    // A VM's last writes may be only in its memory. A container's disk has them all.
    let state = match memory.await??.filter(|_| isolation == Isolation::Vm) {
        Some(memory) if launcher.runtime_for(&memory.hypervisor).is_ok() => {
            State::Saved(memory.into())
        }
        Some(_) => {
            log.say(
                "This host can't restore its memory, so writes that were not synced are missing",
            );
            State::Off
        }
        None => State::Off,
    };
    start(launcher, &MachineSpec { disk, state, ..MachineSpec::of(template) }).await
}

async fn start(launcher: &Launcher, spec: &MachineSpec) -> Result<Machine> {
    let started = timeout(BOOT_TIMEOUT, launcher.start(spec, &mut Stopwatch::start())).await;
    Ok(started.map_err(Into::into).flatten().context("booting the build's VM")?.into_machine())
}

/// A tar of what a guest has over its template's layers. A VM packs that itself, since we never read
/// its file system. The tar is whole only if the guest's VMM still answers afterwards.
pub async fn export(machine: &Machine, control: &mut Control) -> Result<Chunks> {
    Ok(match machine.vm.export().await? {
        Some(tar) => ReaderStream::with_capacity(tar, 256 << 10).err_into().boxed(),
        None => control.layer().await?.into_data_stream().err_into().boxed(),
    })
}
