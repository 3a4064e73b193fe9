//! Merges a template's disk and a snapshot's layers into one raw image, which a container mounts.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use pmem_base::qcow2::CLUSTER_BYTES;

use crate::{Snapshot, Template, disk};

impl Template {
    /// Writes the template's disk to the empty file `raw`, with the changes in `snapshot` if one is
    /// given. Blocks on disk I/O.
    pub fn write_disk(&self, snapshot: Option<&Snapshot>, raw: &File) -> Result<()> {
        let bottom = File::open(self.folder.join(&self.manifest.disk.file))?;
        pmem_base::sparse::copy(&bottom, raw)?;
        let Some(folder) = snapshot.map(Snapshot::disk_folder) else {
            return Ok(());
        };
        let mut data = [0; CLUSTER_BYTES];
        for layer in 0..disk::count(&folder) {
            let layer = disk::open(&folder, layer, self.manifest.shape.disk_bytes())?;
            for &(index, cluster) in layer.clusters() {
                layer.read(cluster, &mut data)?;
                raw.write_all_at(&data, index * CLUSTER_BYTES as u64)?;
            }
        }
        Ok(())
    }
}
