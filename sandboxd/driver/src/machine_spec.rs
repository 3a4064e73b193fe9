//! Turns what a sandbox starts from into the description of a machine, for a runtime to start.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandboxd_artifacts::OpenSnapshot;
use sandboxd_runtime::{MachineSpec, State};
use sandboxd_sandbox::{RestoreMode, StartSource};
use sandboxd_snapshot::{Extents, Isolation, Refused, Snapshot, TierFile, files};
use sandboxd_templates::Templates;
use tokio::task::spawn_blocking;

use crate::host::Host;

/// Several VMs get an image if each would copy more than this, and more than one part in so many.
const LEAST_IMAGE_BYTES: u64 = 1 << 20;
const IMAGE_SHARE: u64 = 16;

/// How a VM gets its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StartKind {
    Standby,
    Template,
    RemoteSnapshot,
    MappedSnapshot,
    SnapshotImage,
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
            Self::MappedSnapshot | Self::SnapshotImage => "mapped_snapshot",
            Self::CopiedSnapshot => "copied_snapshot",
            Self::Boot => "boot",
        }
    }

    /// Whether its memory file is the snapshot's, and not the template's.
    pub fn maps_image(self) -> bool {
        matches!(self, Self::RemoteSnapshot | Self::SnapshotImage)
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
        working_set: loaded.as_ref().and_then(|loaded| loaded.working_set.clone()),
        disk: Some(snapshot.clone()),
        state: State::Off,
        ..templates.machine_spec(template)?
    };
    let maps_template =
        remote_memory.is_none() && matches!(mode, RestoreMode::Private | RestoreMode::Shared);
    let loaded = loaded.filter(|_| maps_template);
    let below = loaded.map(|loaded| templates.extents_of(&loaded, &spec)).transpose()?.flatten();
    let host = host.clone();
    let add_memory = move || {
        let kind = match (remote_memory, mode) {
            (Some(image), _) => add_remote_memory(&host, &mut spec, &snapshot, image)?,
            // A boot is the way to the files of a damaged snapshot, so it checks nothing.
            (None, RestoreMode::Boot | RestoreMode::ReadFiles) => StartKind::Boot,
            (None, _) => add_local_memory(&host, &mut spec, &snapshot, mode, below)?,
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

/// `below` are the extents that any clone of its template maps.
fn add_local_memory(
    host: &Host,
    spec: &mut MachineSpec,
    snapshot: &Arc<Snapshot>,
    mode: RestoreMode,
    below: Option<Extents>,
) -> Result<StartKind> {
    snapshot.check_disk()?;
    let Some(mut memory) = snapshot.memory()? else {
        return Ok(StartKind::Boot);
    };
    let runtime = host.launcher.runtime_for(&memory.hypervisor);
    let runtime = runtime.context(Refused::Incompatible(snapshot.id.clone()))?;
    let (whole_bytes, mut kind) = (memory.bytes(), StartKind::CopiedSnapshot);
    if runtime.maps_extents() {
        let own = Extents::take_from(&mut memory, spec.template.manifest.shape)?;
        if !own.list.is_empty() {
            let mut extents = below.unwrap_or_default();
            extents.cover_with(own);
            (spec.extents, kind) = (Some(extents.into()), StartKind::MappedSnapshot);
        }
    }
    // Pages that can't be mapped, such as compressed ones, are better copied to one image than to
    // each VM. A container's checkpoint is not laid out like its memory, so it has no image.
    if mode == RestoreMode::Shared
        && memory.bytes() > LEAST_IMAGE_BYTES.max(whole_bytes / IMAGE_SHARE)
        && runtime.hypervisor().isolation() == Isolation::Vm
    {
        memory = snapshot.memory()?.context("it has no memory")?;
        replace_memory_file(spec, host.artifacts.local.tiers.image(&spec.template, &memory)?);
        memory.forget_pages();
        (spec.extents, kind) = (None, StartKind::SnapshotImage);
    }
    spec.state = State::Saved(memory.into());
    Ok(kind)
}

fn replace_memory_file(spec: &mut MachineSpec, file: Arc<TierFile>) {
    spec.replacements.retain(|(name, _)| name != files::MEMORY);
    spec.replacements.push((files::MEMORY.into(), file));
}
