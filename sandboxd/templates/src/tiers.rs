//! Keeps the files that clones map in the fastest tier of memory that has room for them, and tells
//! each new VM where they are.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandboxd_artifacts::LoadedTemplate;
use sandboxd_common::Result;
use sandboxd_runtime::MachineSpec;
use sandboxd_snapshot::{Extents, Template, TierFile, WorkingSet, files};
use tokio::task::spawn_blocking;

use crate::Templates;

const PROMOTE_INTERVAL: Duration = Duration::from_secs(10);

fn mapped_paths(template: &Template) -> Vec<PathBuf> {
    template.mapped_files().map(|name| template.folder.join(name)).collect()
}

impl Templates {
    /// Describes a clone of a loaded template.
    pub fn clone_spec(&self, loaded: &LoadedTemplate) -> Result<MachineSpec> {
        let mut spec = self.machine_spec(loaded.template.clone())?;
        spec.working_set = loaded.working_set.clone();
        spec.extents = self.extents_of(loaded, &spec)?.map(Arc::new);
        Ok(spec)
    }

    /// The pages of its template that the VM `spec` maps from elsewhere than its memory file.
    pub fn extents_of(
        &self,
        loaded: &LoadedTemplate,
        spec: &MachineSpec,
    ) -> Result<Option<Extents>> {
        let shape = loaded.template.manifest.shape;
        if let Some((set, memory)) = self.separable_working_set(loaded)
            && let Some(part) = self.artifacts.local.tiers.part_of(&memory)?
        {
            return Ok(Some(Extents::of_working_set(set, part, shape)?));
        }
        let is_replaced = spec.replacements.iter().any(|(name, _)| name == files::MEMORY);
        let shared = loaded.shared_pages.as_ref().filter(|_| !is_replaced);
        Ok(shared.map(|it| it.extents(shape)).transpose().context("opening the memory of base")?)
    }

    /// Describes a VM that maps the fastest copy of each of the template's files.
    pub fn machine_spec(&self, template: Arc<Template>) -> Result<MachineSpec> {
        let (tiers, mut spec) = (&self.artifacts.local.tiers, MachineSpec::of(template.clone()));
        for name in template.mapped_files() {
            let original = template.folder.join(name);
            let own = if tiers.has_tiers() { tiers.copy_of(&original)? } else { None };
            let shared =
                || self.artifacts.replication.shared_copy(&original).map(TierFile::outside);
            spec.replacements.extend(own.or_else(shared).map(|copy| (name.to_owned(), copy)));
        }
        self.used.notify_one();
        Ok(spec)
    }

    /// Returns the working set and the memory file, if the working set can lie in a faster tier
    /// than the rest of that file.
    fn separable_working_set<'a>(
        &self,
        loaded: &'a LoadedTemplate,
    ) -> Option<(&'a WorkingSet, PathBuf)> {
        let is_separable = self.artifacts.local.tiers.has_tiers()
            && self.launcher.runtime.maps_extents()
            && loaded.template.mapped_files().any(|name| name == files::MEMORY);
        let set = loaded.working_set.as_ref().filter(|_| is_separable)?;
        Some((set, loaded.template.folder.join(files::MEMORY)))
    }

    /// Evicts the copies of files that no template has any more. This blocks the thread.
    pub(crate) fn trim_copies(&self) -> Result<()> {
        let local = &self.artifacts.local;
        let ids = local.templates.list()?.into_iter();
        let templates = ids.filter_map(|id| Template::open(local.templates.folder.join(id)).ok());
        local.tiers.trim_copies(&templates.flat_map(|it| mapped_paths(&it)).collect::<Vec<_>>());
        Ok(())
    }

    /// Reads the working set into the page cache. This blocks the thread.
    pub(crate) fn read_ahead(&self, loaded: &LoadedTemplate) -> Result<()> {
        let (Some(working_set), template) = (&loaded.working_set, &loaded.template) else {
            return Ok(());
        };
        for name in template.mapped_files() {
            let original = template.folder.join(name);
            let copy = self.artifacts.local.tiers.copy_of(&original)?;
            let shared = || self.artifacts.replication.shared_copy(&original);
            let path = copy.map(|copy| copy.path.clone()).or_else(shared).unwrap_or(original);
            working_set.read_ahead(name, &path).context("reading the working set")?;
        }
        Ok(())
    }

    pub(crate) async fn keep_promoting(self: Arc<Self>) {
        loop {
            self.used.notified().await;
            for loaded in self.artifacts.local.loaded.all() {
                let (this, template) = (self.clone(), loaded.clone());
                if let Ok(true) = spawn_blocking(move || this.promote(&template)).await {
                    loaded.promoted.notify_one();
                }
            }
            tokio::time::sleep(PROMOTE_INTERVAL).await;
        }
    }

    /// Copies a template's files to the tiers that their use has earned them, and says whether any
    /// has moved. This blocks the thread.
    pub(crate) fn promote(&self, loaded: &LoadedTemplate) -> bool {
        let promote = || {
            let (tiers, mut has_moved) = (&self.artifacts.local.tiers, false);
            for path in mapped_paths(&loaded.template) {
                has_moved |= tiers.promote(&path)?;
            }
            if let Some((set, memory)) = self.separable_working_set(loaded) {
                has_moved |= tiers.promote_part(&memory, set.pages_of(files::MEMORY))?;
            }
            anyhow::Ok(has_moved)
        };
        promote().inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or(false)
    }
}
