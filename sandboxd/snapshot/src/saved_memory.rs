//! Reads back a snapshot's memory, and verifies every page against its digest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::pack::{Pack, PackReader};
use crate::pack_store::PackStore;
use crate::page::{PAGE, PAGE_BYTES};
use crate::page_map::{PageLocation, PageMap};
use crate::{Hypervisor, Refused};

const BATCH_PAGES: u32 = 256;

#[derive(Debug)]
pub struct SavedMemory {
    pub snapshot: String,
    pub hypervisor: Hypervisor,
    /// The device state, in the runtime's own format.
    pub devices: Vec<u8>,
    pub(crate) map: PageMap,
    pub(crate) packs: Vec<Arc<Pack>>,
    /// The ids of the packs that this guest or its ancestors have written.
    pub(crate) lineage: Vec<String>,
    pub(crate) store: Arc<PackStore>,
}

impl SavedMemory {
    /// The size of the pages that differ from the template.
    pub fn bytes(&self) -> u64 {
        self.map.page_count() * PAGE
    }

    pub fn has_compressed_packs(&self) -> bool {
        self.packs
            .iter()
            .any(|pack| PackReader::open(pack).is_ok_and(|reader| reader.is_compressed()))
    }

    /// Drops the pages and keeps the device state, for a VM that maps the snapshot's image instead.
    pub fn forget_pages(&mut self) {
        self.map.0.clear();
        self.packs.clear();
    }

    /// Calls `write` with each run of pages that differ from the template, and the number of the
    /// run's first page.
    pub fn replay(&self, mut write: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let damaged = |pack: &Pack, error: anyhow::Error| {
            error
                .context(format!("pack {}", pack.id))
                .context(Refused::Damaged(self.snapshot.clone()))
        };
        let open = |pack: &Pack| -> Result<_> {
            let reader = PackReader::open(pack)?;
            Ok((reader.digests(pack)?, reader))
        };
        let open_if_used = |(pack, uses): (&Arc<Pack>, u64)| {
            (uses > 0).then(|| open(pack).map_err(|error| damaged(pack, error))).transpose()
        };
        let readers = self.packs.iter().zip(self.map.uses(self.packs.len())).map(open_if_used);
        let readers = readers.collect::<Result<Vec<_>>>()?;

        let mut batch = Vec::new();
        for extent in &self.map.0 {
            for done in (0..extent.count).step_by(BATCH_PAGES as usize) {
                batch.clear();
                batch.resize((extent.count - done).min(BATCH_PAGES) as usize, [0; PAGE_BYTES]);
                if let PageLocation::Stored { pack, slot } = extent.location.plus(done) {
                    let (digests, reader) = readers[pack as usize].as_ref().expect("it is used");
                    reader
                        .read_checked(digests, slot, &mut batch)
                        .map_err(|error| damaged(&self.packs[pack as usize], error))?;
                }
                write((extent.first + done).into(), batch.as_flattened())?;
            }
        }
        Ok(())
    }

    /// Writes the pages at their offsets in a file that is laid out like the template's memory.
    pub fn write_into(&self, file: &File) -> Result<()> {
        self.replay(|first, pages| {
            file.write_all_at(pages, first * PAGE).context("laying out the guest's memory")
        })
    }
}
