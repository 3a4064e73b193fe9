//! What a sandbox starts from, and the checks and the files that it takes to start from that.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandboxd_runtime::{MachineSpec, State};
use sandboxd_snapshot::{
    Extents, Isolation, Memory, Refused, Snapshot, Template, TierFile, WorkingSet, files,
};
use tokio::task::spawn_blocking;

use crate::Engine;
use crate::templates::Served;

#[derive(Clone, Debug)]
pub enum Seed {
    Template(Arc<Served>),
    Snapshot(Saved, Way),
}

/// A snapshot, with the build that it differs from.
#[derive(Clone, Debug)]
pub struct Saved {
    pub snapshot: Arc<Snapshot>,
    pub build_id: String,
    pub template: Arc<Template>,
    /// Its memory, if it is another node's and so must be mapped from there.
    pub image: Option<PathBuf>,
}

/// How a VM gets a snapshot's memory, unless it can map the packs in place. From a snapshot that
/// has none, it boots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The pages that differ are copied, and the template's stay shared with all its clones.
    Private,
    /// It maps an image of the whole, which pays when there are several.
    Shared,
    Boot,
}

impl Seed {
    pub fn template(&self) -> &Arc<Template> {
        match self {
            Self::Template(served) => &served.template,
            Self::Snapshot(saved, _) => &saved.template,
        }
    }

    pub fn build_id(&self) -> &str {
        match self {
            Self::Template(served) => &served.build_id,
            Self::Snapshot(saved, _) => &saved.build_id,
        }
    }
}

impl Engine {
    pub(crate) async fn origin(self: &Arc<Self>, seed: &Seed) -> Result<MachineSpec> {
        let (saved, way) = match seed {
            Seed::Template(served) => return self.served_origin(served),
            Seed::Snapshot(saved, way) => (saved, way),
        };
        let served =
            self.catalog.all().into_iter().find(|served| served.build_id == saved.build_id);
        let working_set = served.and_then(|served| served.working_set.clone());
        let origin = MachineSpec { working_set, ..self.template_origin(saved.template.clone())? };
        let (engine, Saved { snapshot, image, .. }, way) = (self.clone(), saved.clone(), *way);
        spawn_blocking(move || match image {
            Some(image) => engine.add_visitor(origin, snapshot, image),
            None => engine.add_snapshot(origin, snapshot, way),
        })
        .await?
    }

    pub(crate) fn served_origin(&self, served: &Served) -> Result<MachineSpec> {
        let mut origin = self.template_origin(served.template.clone())?;
        origin.working_set = served.working_set.clone();
        if let Some((set, memory)) = self.separable_working_set(served)
            && let Some(part) = self.pool.part_of(&memory)?
        {
            origin.extents =
                Some(Extents::of_working_set(set, part, served.template.manifest.shape)?.into());
        }
        Ok(origin)
    }

    /// The working set and the memory file, if the one can lie in another tier than the other.
    pub(crate) fn separable_working_set<'a>(
        &self,
        served: &'a Served,
    ) -> Option<(&'a WorkingSet, PathBuf)> {
        let is_separable = self.pool.has_tiers()
            && self.cloner.runtime.maps_extents()
            && served.template.manifest.memory == Memory::Mmap;
        Some((
            served.working_set.as_ref().filter(|_| is_separable)?,
            served.template.folder.join(files::MEMORY),
        ))
    }

    /// A container's checkpoint is not laid out like its memory, so its pages are always copied.
    pub(crate) fn maps_image(&self, way: Way) -> bool {
        way == Way::Shared && self.hypervisor().isolation() == Isolation::Vm
    }

    fn template_origin(&self, template: Arc<Template>) -> Result<MachineSpec> {
        let mut origin = MachineSpec::of(template.clone());
        if self.pool.has_tiers() {
            for name in template.mapped_files() {
                let copy = self.pool.copy_of(&template.folder.join(name))?;
                origin.replacements.extend(copy.map(|copy| (name.to_owned(), copy)));
            }
            self.catalog.used.notify_one();
        }
        if let Some(node) = &self.node {
            for name in template.mapped_files() {
                let is_placed = origin.replacements.iter().any(|(placed, _)| placed == name);
                let copy =
                    node.exchange.shared_copy(&template.folder.join(name)).filter(|_| !is_placed);
                origin
                    .replacements
                    .extend(copy.map(|copy| (name.to_owned(), TierFile::outside(copy))));
            }
        }
        Ok(origin)
    }

    /// Each block of another node's snapshot is checked as it comes, so nothing is read here.
    fn add_visitor(
        &self,
        mut origin: MachineSpec,
        snapshot: Arc<Snapshot>,
        image: PathBuf,
    ) -> Result<MachineSpec> {
        let mut memory = snapshot.memory()?.context("it has no memory")?;
        let runtime = self.cloner.runtime_for(&memory.hypervisor);
        runtime.context(Refused::Incompatible(snapshot.id.clone()))?;
        memory.forget_pages();
        if let Some(set) = origin.working_set.clone() {
            let image = image.clone();
            // The guest waits for whatever this has not brought in time.
            spawn_blocking(move || set.read_ahead(files::MEMORY, &image));
        }
        origin.replacements.retain(|(name, _)| name != files::MEMORY);
        origin.replacements.push((files::MEMORY.into(), TierFile::outside(image)));
        Ok(MachineSpec { disk: Some(snapshot), state: State::Saved(memory.into()), ..origin })
    }

    fn add_snapshot(
        &self,
        mut origin: MachineSpec,
        snapshot: Arc<Snapshot>,
        way: Way,
    ) -> Result<MachineSpec> {
        // A boot is the way to the files of a damaged snapshot, so it checks nothing.
        let memory = match way {
            Way::Boot => None,
            Way::Private | Way::Shared => snapshot.check_disk().and_then(|()| snapshot.memory())?,
        };
        origin.state = State::Off;
        if let Some(mut memory) = memory {
            let runtime = self.cloner.runtime_for(&memory.hypervisor);
            let runtime = runtime.context(Refused::Incompatible(snapshot.id.clone()))?;
            // A compressed pack can't be mapped, and is better copied to an image than to each VM.
            if runtime.maps_extents() && !(way == Way::Shared && memory.has_compressed_packs()) {
                origin.extents =
                    Some(snapshot.extents(&mut memory, origin.template.manifest.shape)?.into());
            } else if self.maps_image(way) {
                origin.replacements.retain(|(name, _)| name != files::MEMORY);
                origin
                    .replacements
                    .push((files::MEMORY.into(), self.pool.image(&origin.template, &memory)?));
                memory.forget_pages();
            }
            origin.state = State::Saved(memory.into());
        }
        Ok(MachineSpec { disk: Some(snapshot), ..origin })
    }
}
