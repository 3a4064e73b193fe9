//! Gives a snapshot's files to a machine of another size. Nothing is copied.
//!
//! Memory fits only the machine that it was saved from, so the result has none, and boots. Its
//! template is never cloned, and has no saved state. A larger disk lies on the same layers, since
//! qcow2 reads zeros past the end of a backing file, and the guest enlarges its file system.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::{Draft, Isolation, Manifest, Shape, Snapshot, SnapshotStore, Template, files};

impl Manifest {
    /// Fails if the disk can't be given the size that it has in `shape`.
    pub fn check_resize(&self, shape: Shape) -> Result<()> {
        let own = self.shape.disk_mib;
        ensure!(shape.disk_mib >= own, "its disk has {own} MiB, and can't shrink");
        if shape.disk_mib > own {
            let fix = "build a template from a snapshot of it";
            let is_vm = self.hypervisor.isolation() == Isolation::Vm;
            ensure!(is_vm, "a container's disk can't grow; {fix}");
            ensure!(
                self.has_growable_disk(),
                "an older release made its disk, which can't grow; {fix}"
            );
        }
        Ok(())
    }
}

impl Template {
    /// Makes this template's folder out of one that differs only in its shape. Blocks until it is
    /// synced.
    pub fn link_from(&self, source: &Self) -> Result<()> {
        source.manifest.check_resize(self.manifest.shape)?;
        let anew = [files::MANIFEST, files::SIZES, files::MEMORY, files::WORKING_SET];
        let mut kept = source.files()?;
        kept.retain(|(name, _)| !anew.contains(&&**name) && Path::new(name).iter().count() == 1);
        self.install(&kept).context("linking the template's files")?;
        let memory = File::create_new(self.folder.join(files::MEMORY))?;
        memory.set_len(self.manifest.shape.memory_bytes())?;
        self.seal()
    }
}

impl Snapshot {
    /// A new snapshot with this one's disk on `template`. Blocks until it is synced.
    pub fn with_template(
        &self,
        store: Arc<SnapshotStore>,
        template: &Template,
    ) -> Result<Arc<Self>> {
        Draft::of_disk(store, Some(self), template)?.commit()
    }

    /// A new snapshot that has the template's own files. Blocks until it is synced.
    pub fn of_template(store: Arc<SnapshotStore>, template: &Template) -> Result<Arc<Self>> {
        Draft::of_disk(store, None, template)?.commit()
    }
}
