//! What a VM starts from, and how those files are mounted in its jail.

use std::sync::Arc;

use anyhow::{Context, Result};
use pmem_base::qcow2::{Backing, create_overlay};
use sandboxd_jail::{Mount, ReadySlot, create_open_dir, inside};
use sandboxd_snapshot::{
    DiskPaths, Extents, SavedMemory, Snapshot, Template, TierFile, WorkingSet,
};

use crate::spec::{OVERLAY, in_slot, in_template};

const LAYERS: &str = "layers";
pub const DISK_PATHS: DiskPaths = DiskPaths { template: inside::TEMPLATE, layers: "/vm/layers" };
/// Holds a snapshot's state until the VMM has read it.
pub(crate) const RESTORE: &str = "restore";

#[derive(Clone, Debug)]
pub struct MachineSpec {
    pub template: Arc<Template>,
    /// Files from the tier pool to mount over the template's, each with the name of the file that
    /// it replaces.
    pub replacements: Vec<(String, Arc<TierFile>)>,
    /// Parts of files that are mapped over the memory file.
    pub extents: Option<Arc<Extents>>,
    /// The pages to map in advance, or `None` if prefetch is off.
    pub working_set: Option<Arc<WorkingSet>>,
    /// The snapshot whose disk layers lie on top of the template's disk.
    pub disk: Option<Arc<Snapshot>>,
    pub state: State,
}

#[derive(Clone, Debug)]
pub enum State {
    Template,
    /// A snapshot's state. Its pages that no replacement file or extent provides are copied into
    /// the guest.
    Saved(Arc<SavedMemory>),
    /// There is no saved state, so the VM boots.
    Off,
}

impl MachineSpec {
    pub fn of(template: Arc<Template>) -> Self {
        Self {
            template,
            replacements: Vec::new(),
            extents: None,
            working_set: None,
            disk: None,
            state: State::Template,
        }
    }

    /// The most memory that restoring a snapshot's pages takes. Some runtimes read them from a
    /// tmpfs.
    pub fn copied_bytes(&self) -> u64 {
        match &self.state {
            State::Saved(memory) => 2 * memory.bytes(),
            State::Template | State::Off => 0,
        }
    }

    pub(crate) fn disk_layers(&self) -> usize {
        self.disk.as_ref().map_or(0, |snapshot| snapshot.disk_layers())
    }

    /// Gives the slot its disk, and returns what must be mounted over the template.
    pub(crate) fn prepare_slot(&self, slot: &ReadySlot) -> Result<Vec<Mount>> {
        let (path, format) = DISK_PATHS.below(self.disk_layers(), &self.template);
        let backing =
            Backing { path: &path, format, bytes: self.template.manifest.shape.disk_bytes() };
        create_overlay(&slot.create_file(OVERLAY)?, backing)
            .context("creating the sandbox's disk")?;

        let replacements = self
            .replacements
            .iter()
            .map(|(name, file)| Mount::shared(&file.path, in_template(name)));
        let mut mounts = replacements.collect::<Result<Vec<_>>>()?;
        if let Some(snapshot) = &self.disk {
            create_open_dir(&slot.folder().join(LAYERS))?;
            mounts.push(Mount::shared(&snapshot.disk_folder(), in_slot(LAYERS))?);
        }
        Ok(mounts)
    }
}

/// Creates an empty tmpfs for a snapshot's state, and returns it with its path in the jail.
pub(crate) fn restore_folder(slot: &ReadySlot) -> Result<(Mount, String)> {
    create_open_dir(&slot.folder().join(RESTORE))?;
    Ok((Mount::scratch(in_slot(RESTORE))?, in_slot(RESTORE)))
}
