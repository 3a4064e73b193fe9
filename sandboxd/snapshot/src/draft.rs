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

use crate::capture::{Captured, Earlier, MemoryFile, capture};
use crate::disk::{self, DiskPaths, SavedDisk, Written};
use crate::pack::PackWriter;
use crate::snapshot::{self, Contents, LayerDigests, MemoryContents, checksum};
use crate::{
    Hypervisor, Isolation, Ram, Remap, RemapThresholds, Snapshot, SnapshotStore, Template, files,
};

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
    /// The guest's last snapshot that has memory, or the one that it was started from.
    pub parent: Option<Arc<Snapshot>>,
    /// The snapshot whose image the guest has in place of the template's memory file.
    pub image_of: Option<Arc<Snapshot>>,
    pub hypervisor: Hypervisor,
    pub devices: Vec<u8>,
    /// Whether clones are likely to start from the new snapshot at once.
    pub read_soon: bool,
    /// Whether it may refer to equal pages that unrelated sandboxes have stored. That saves space,
    /// but clones must copy those pages, and each later snapshot must read them.
    pub shares_with_team: bool,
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
    /// How many extents the guest maps from packs.
    pack_mappings: usize,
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

        let pack_mappings = memory.as_ref().map_or(0, |memory| memory.ram.pack_mappings().len());
        let memory = memory.map(|memory| {
            let memory_file = match memory.image_of.map(|snapshot| snapshot.memory()) {
                None => MemoryFile::Template,
                Some(Ok(Some(saved))) => MemoryFile::Image(saved.into()),
                Some(_) => MemoryFile::Unknown,
            };
            // A container's pages move within its checkpoint, so only their digests find them.
            let is_container = memory.hypervisor.isolation() == Isolation::Container;
            let inherited =
                memory.parent.as_ref().filter(|_| is_container).and_then(|it| it.pack_ids().ok());
            let earlier = Earlier {
                store: &store.packs,
                template: &File::open(template.folder.join(files::MEMORY))?,
                memory_file,
                parent: memory.parent.as_ref().and_then(|parent| parent.memory().ok()?),
                find: (memory.shares_with_team || is_container)
                    .then(|| store.packs.page_finder(inherited.unwrap_or_default())),
            };
            let writer = PackWriter::new(store.packs.temporary_file()?, memory.read_soon);
            let captured = capture(&memory.ram, earlier, writer).context("saving the memory")?;
            anyhow::Ok((captured, memory.hypervisor, memory.devices))
        });
        let memory = memory.transpose()?;
        let parent = parent.map(|parent| parent.id.clone());
        let contents = Contents { build, parent, shape, disk: disk.digests.clone(), memory: None };
        Ok(Self { memory, pack_mappings, store, folder, snapshot, contents, disk, new_layer })
    }

    /// What the guest should map from this snapshot before it runs on, if that is worth the time.
    pub fn remap(&self, least: RemapThresholds) -> Option<Remap> {
        let (captured, ..) = self.memory.as_ref()?;
        let new = captured.new_pack.as_ref().map(|writer| self.store.packs.get(&writer.id()));
        let packs = captured.old_packs.iter().cloned().chain(new).collect();
        Remap::plan(captured, packs, self.pack_mappings, self.contents.shape, least)
    }

    /// Has no memory, and hard links to the disk layers of `parent` if there is one.
    pub(crate) fn of_disk(
        store: Arc<SnapshotStore>,
        parent: Option<&Snapshot>,
        template: &Template,
    ) -> Result<Self> {
        let (shape, (snapshot, folder, layers)) = (template.manifest.shape, begin(&store)?);
        let mut disk = LayerDigests::default();
        if let Some(parent) = parent {
            disk::link(&parent.disk_folder(), parent.disk_layers(), &layers)?;
            disk = parent.layer_digests(shape)?;
        }
        let parent = parent.map(|parent| parent.id.clone());
        let contents = Contents {
            build: template.id(),
            parent,
            shape,
            disk: disk.digests.clone(),
            memory: None,
        };
        Ok(Self {
            memory: None,
            pack_mappings: 0,
            store,
            folder,
            snapshot,
            contents,
            disk,
            new_layer: None,
        })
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
            let new_id = new_pack.as_ref().map(PackWriter::id);
            self.contents.memory = Some(MemoryContents {
                hypervisor,
                devices: write(snapshot::DEVICES, &devices)?,
                map: write(snapshot::PAGE_MAP, &captured.map.encode())?,
                packs: packs.iter().map(|pack| pack.id.clone()).chain(new_id.clone()).collect(),
                lineage: captured.lineage.into_iter().chain(new_id).collect(),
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
