//! Takes a snapshot in two steps, so that the guest doesn't wait for the disk. [`Draft::read`]
//! copies the data while the guest is stopped, and [`Draft::commit`] makes it durable. A dropped
//! draft leaves no files.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::capture::{Captured, Mapped, capture};
use crate::disk::{self, DiskPaths, SavedDisk, Written};
use crate::pack::PackWriter;
use crate::snapshot::{self, Contents, LayerDigests, MemoryContents, checksum};
use crate::{Hypervisor, Ram, Snapshot, SnapshotStore, Template, files};

/// The stopped guest to take a snapshot of.
#[derive(Debug)]
pub struct Source<R> {
    pub build: String,
    pub template: Arc<Template>,
    /// The snapshot that the guest was started from, or a later snapshot of the guest.
    pub parent: Option<Arc<Snapshot>>,
    pub written: Written,
    pub paths: DiskPaths,
    /// With `None`, only the disk is saved.
    pub memory: Option<MemorySource<R>>,
}

#[derive(Debug)]
pub struct MemorySource<R> {
    pub ram: R,
    /// The snapshot whose pages the guest maps, unless they were all copied into its private
    /// memory.
    pub mapped: Option<Arc<Snapshot>>,
    pub hypervisor: Hypervisor,
    pub devices: Vec<u8>,
    /// Whether clones are likely to start from the new snapshot at once.
    pub read_soon: bool,
}

#[derive(Debug)]
pub struct Draft {
    store: Arc<SnapshotStore>,
    /// It is dropped first, so that garbage collection never finds the folder with no handle.
    folder: TempDir,
    snapshot: Arc<Snapshot>,
    contents: Contents,
    disk: LayerDigests,
    new_layer: Option<File>,
    memory: Option<(Captured, Hypervisor, Vec<u8>)>,
}

impl Draft {
    /// Copies the guest's changes, blocking on disk I/O. The guest may run again once this returns.
    pub fn read(store: Arc<SnapshotStore>, source: Source<impl Ram>) -> Result<Self> {
        let Source { build, template, parent, written, paths, memory } = source;
        let shape = template.manifest.shape;
        let (snapshot, folder, layers) = begin(&store)?;
        let below = parent.as_ref().map(|parent| parent.disk_folder());
        let SavedDisk { kept, new } =
            disk::save(&written, below.as_deref(), &template, paths, &layers)
                .context("saving the disk")?;
        let mut disk = parent
            .as_ref()
            .map(|parent| parent.layer_digests(shape))
            .transpose()?
            .unwrap_or_default();
        let (new_layer, digest) = new.unzip();
        disk.digests.splice(kept.., digest);
        disk.read = disk.read.min(kept);

        let memory = memory.map(|MemorySource { ram, mapped, hypervisor, devices, read_soon }| {
            let mapped = match mapped.map(|snapshot| snapshot.memory()) {
                None => Mapped::Template,
                Some(Ok(Some(saved))) => Mapped::Snapshot(saved.map, saved.packs),
                Some(_) => Mapped::Unknown,
            };
            let original = File::open(template.folder.join(files::MEMORY))?;
            let inherited = parent.as_ref().and_then(|parent| parent.pack_ids().ok());
            let find = store.packs.page_finder(inherited.unwrap_or_default());
            let writer = PackWriter::new(store.packs.temporary_file()?, read_soon);
            let captured = capture(&ram, &original, mapped, find, writer);
            anyhow::Ok((captured.context("saving the memory")?, hypervisor, devices))
        });
        let parent = parent.map(|parent| parent.id.clone());
        let contents = Contents { build, parent, shape, disk: disk.digests.clone(), memory: None };
        Ok(Self { memory: memory.transpose()?, store, folder, snapshot, contents, disk, new_layer })
    }

    /// Has hard links to the disk layers of `parent`, and no memory.
    pub(crate) fn of_disk(
        store: Arc<SnapshotStore>,
        parent: &Snapshot,
        template: &Template,
    ) -> Result<Self> {
        let (shape, (snapshot, folder, layers)) = (template.manifest.shape, begin(&store)?);
        disk::link(&parent.disk_folder(), parent.disk_layers(), &layers)?;
        let (disk, parent) = (parent.layer_digests(shape)?, Some(parent.id.clone()));
        let contents = Contents {
            build: template.id(),
            parent,
            shape,
            disk: disk.digests.clone(),
            memory: None,
        };
        Ok(Self { memory: None, store, folder, snapshot, contents, disk, new_layer: None })
    }

    /// Adds the snapshot to its store. Blocks until all its files are synced.
    pub fn commit(mut self) -> Result<Arc<Snapshot>> {
        let path = self.folder.path().to_owned();
        let mut unsynced = Vec::from_iter(self.new_layer);
        let mut write = |name: &str, bytes: &[u8]| {
            let mut file = File::create_new(path.join(name))?;
            file.write_all(bytes).with_context(|| format!("writing the snapshot's {name}"))?;
            unsynced.push(file);
            anyhow::Ok(checksum(bytes))
        };
        let (mut packs, mut new_pack) = (Vec::new(), None);
        if let Some((captured, hypervisor, devices)) = self.memory {
            (packs, new_pack) = (captured.old_packs, captured.new_pack);
            self.contents.memory = Some(MemoryContents {
                hypervisor,
                devices: write(snapshot::DEVICES, &devices)?,
                map: write(snapshot::PAGE_MAP, &captured.map.encode())?,
                packs: packs
                    .iter()
                    .map(|pack| pack.id.clone())
                    .chain(new_pack.as_ref().map(|pack| pack.id()))
                    .collect(),
            });
        }
        write(snapshot::MANIFEST, self.contents.encode()?.as_bytes())?;
        if let Some(writer) = new_pack {
            packs.push(self.store.packs.add(writer).context("writing the snapshot's pages")?);
        }
        for folder in [
            path.join(snapshot::DISK),
            path.clone(),
            self.store.packs.folder.clone(),
            self.store.folder.clone(),
        ] {
            unsynced.push(File::open(folder)?);
        }
        unsynced.iter().try_for_each(File::sync_all).context("syncing the snapshot")?;

        self.folder.disable_cleanup(true);
        *self.snapshot.disk.lock() = self.disk;
        self.store.finish(&self.snapshot, packs);
        Ok(self.snapshot)
    }
}

/// Also returns the new snapshot's folder, and the one for its disk layers.
fn begin(store: &SnapshotStore) -> Result<(Arc<Snapshot>, TempDir, PathBuf)> {
    let (snapshot, folder) = store.begin_new().context("creating the snapshot's folder")?;
    let layers = folder.path().join(snapshot::DISK);
    fs::create_dir(&layers)?;
    fs::set_permissions(&layers, Permissions::from_mode(0o755))?;
    Ok((snapshot, folder, layers))
}
