//! Turns what a sandbox starts from into the description of a machine, for a runtime to start.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_runtime::{MachineSpec, State};
use sandboxd_sandbox::{RestoreMode, StartSource};
use sandboxd_snapshot::{Isolation, Refused, Snapshot, TierFile, files};
use sandboxd_templates::Templates;
use tokio::task::spawn_blocking;

use crate::host::Host;

/// How a VM gets its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StartKind {
    Standby,
    Template,
    RemoteSnapshot,
    MappedSnapshot,
    CopiedSnapshot,
    Boot,
}

impl StartKind {
    /// The value of the metrics' label `kind`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Standby => "standby",
            Self::Template => "on_demand",
            Self::RemoteSnapshot => "remote_snapshot",
            Self::MappedSnapshot => "mapped_snapshot",
            Self::CopiedSnapshot => "copied_snapshot",
            Self::Boot => "boot",
        }
    }

    pub fn maps_snapshot(self) -> bool {
        matches!(self, Self::RemoteSnapshot | Self::MappedSnapshot)
    }
}

pub async fn describe(
    host: &Arc<Host>,
    templates: &Templates,
    source: &StartSource,
) -> Result<(MachineSpec, StartKind)> {
    let (OpenSnapshot { snapshot, template, remote_memory }, mode) = match source {
        StartSource::Template(it) => return Ok((templates.clone_spec(it)?, StartKind::Template)),
        StartSource::Snapshot(snapshot, mode) => (snapshot.clone(), *mode),
    };
    let loaded = host.artifacts.local.loaded.of_build(&template.id()).pop();
    let mut spec = MachineSpec {
        working_set: loaded.and_then(|loaded| loaded.working_set.clone()),
        disk: Some(snapshot.clone()),
        state: State::Off,
        ..templates.machine_spec(template)?
    };
    let host = host.clone();
    let add_memory = move || {
        let kind = match (remote_memory, mode) {
            (Some(image), _) => add_remote_memory(&host, &mut spec, &snapshot, image)?,
            // A boot is the way to the files of a damaged snapshot, so it checks nothing.
            (None, RestoreMode::Boot | RestoreMode::ReadFiles) => StartKind::Boot,
            (None, _) => add_local_memory(&host, &mut spec, &snapshot, mode)?,
        };
        Ok((spec, kind))
    };
    spawn_blocking(add_memory).await?
}

/// Each block of another node's snapshot is checked as it arrives, so nothing is checked here.
fn add_remote_memory(
    host: &Host,
    spec: &mut MachineSpec,
    snapshot: &Snapshot,
    image: PathBuf,
) -> Result<StartKind> {
    let mut memory = snapshot.memory()?.context("it has no memory")?;
    let runtime = host.launcher.runtime_for(&memory.hypervisor);
    runtime.context(Refused::Incompatible(snapshot.id.clone()))?;
    memory.forget_pages();
    if let Some(set) = spec.working_set.clone() {
        let image = image.clone();
        // The guest waits for any page that this has not fetched in time.
        spawn_blocking(move || set.read_ahead(files::MEMORY, &image));
    }
    replace_memory_file(spec, TierFile::outside(image));
    spec.state = State::Saved(memory.into());
    Ok(StartKind::RemoteSnapshot)
}

fn add_local_memory(
    host: &Host,
    spec: &mut MachineSpec,
    snapshot: &Arc<Snapshot>,
    mode: RestoreMode,
) -> Result<StartKind> {
    snapshot.check_disk()?;
    let Some(mut memory) = snapshot.memory()? else {
        return Ok(StartKind::Boot);
    };
    let runtime = host.launcher.runtime_for(&memory.hypervisor);
    let runtime = runtime.context(Refused::Incompatible(snapshot.id.clone()))?;
    let is_shared = mode == RestoreMode::Shared;
    // Compressed pages can't be mapped, and are better copied to one image than to each VM.
    let kind = if runtime.maps_extents() && !(is_shared && memory.has_compressed_packs()) {
        spec.extents = Some(snapshot.extents(&mut memory, spec.template.manifest.shape)?.into());
        StartKind::MappedSnapshot
    } else if is_shared && runtime.hypervisor().isolation() == Isolation::Vm {
        let image = host.artifacts.local.tiers.image(&spec.template, &memory)?;
        replace_memory_file(spec, image);
        memory.forget_pages();
        StartKind::MappedSnapshot
    } else {
        // A container's checkpoint is not laid out like its memory, so it always comes here.
        StartKind::CopiedSnapshot
    };
    spec.state = State::Saved(memory.into());
    Ok(kind)
}

fn replace_memory_file(spec: &mut MachineSpec, file: Arc<TierFile>) {
    spec.replacements.retain(|(name, _)| name != files::MEMORY);
    spec.replacements.push((files::MEMORY.into(), file));
}
