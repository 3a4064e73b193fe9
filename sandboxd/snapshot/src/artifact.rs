//! Templates and snapshots as lists of files, which is how they pass between nodes.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::pack::Pack;
use crate::pack_store::{PACKS, PackStore};
use crate::page::PAGE;
use crate::page_map::PageLocation;
use crate::snapshot::{Contents, DEVICES, DISK, MANIFEST, PAGE_MAP};
use crate::{Hypervisor, Isolation, SavedMemory, Snapshot, SnapshotStore, Template, disk, files};

/// Pairs of a file's path within the artifact and its path on this host.
pub type Files = Vec<(String, PathBuf)>;

/// How a snapshot's memory is made of its template's and its packs.
#[derive(Debug)]
pub struct Layout {
    /// The packs' paths within the artifact.
    pub packs: Vec<String>,
    pub patches: Vec<Patch>,
}

/// Bytes that differ from the template's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Patch {
    pub start: u64,
    pub bytes: u64,
    /// The index of a pack and the byte offset in it, or `None` for zeros.
    pub from: Option<(usize, u64)>,
}

impl Template {
    pub fn files(&self) -> Result<Files> {
        let sizes: BTreeMap<String, u64> =
            serde_json::from_slice(&fs::read(self.folder.join(files::SIZES))?)?;
        let names = sizes.into_keys().chain([files::SIZES.into()]);
        Ok(names.map(|name| (name.clone(), self.folder.join(name))).collect())
    }

    /// Creates the template's folder from hard links to `files`. Blocks until it is synced.
    pub fn install(&self, files: &Files) -> Result<()> {
        let is_container = self.manifest.hypervisor.isolation() == Isolation::Container;
        let folders = [files::STATE].into_iter().chain(is_container.then_some(files::PAGES));
        assemble(&self.folder, folders, files.iter(), files::MANIFEST)
    }
}

impl Snapshot {
    pub fn files(&self) -> Result<Files> {
        let contents = Contents::read(&self.folder)?;
        let layers = (0..contents.disk.len()).map(|it| format!("{DISK}/{}", disk::layer_name(it)));
        let memory = contents.memory.iter().flat_map(|_| [PAGE_MAP, DEVICES]);
        let own = memory.chain([MANIFEST]).map(String::from).chain(layers);
        let packs = contents.memory.iter().flat_map(|memory| &memory.packs);
        let packs = packs.map(|id| self.packs.get(id)).map(|it| (path_of(&it), it.path.clone()));
        Ok(own.map(|name| (name.clone(), self.folder.join(name))).chain(packs).collect())
    }

    /// Returns the id of the template build that it is based on, and the hypervisor that saved its
    /// memory.
    pub fn origin(&self) -> Result<(String, Option<Hypervisor>)> {
        let Contents { build, memory, .. } = Contents::read(&self.folder)?;
        Ok((build, memory.map(|memory| memory.hypervisor)))
    }

    /// Opens another node's snapshot, which belongs to no local store. `folder` also holds its
    /// packs, and the file system behind it verifies everything that is read.
    pub fn remote(id: &str, folder: PathBuf) -> Result<Self> {
        Contents::read(&folder)?;
        let packs = PackStore::new(&folder);
        Ok(Self::new(id.into(), folder, packs))
    }
}

impl SavedMemory {
    /// Returns `None` if a pack is compressed, and so can't be mapped.
    pub fn layout(&self) -> Option<Layout> {
        let patches = self.map.0.iter().map(|extent| Patch {
            start: u64::from(extent.first) * PAGE,
            bytes: u64::from(extent.count) * PAGE,
            from: match extent.location {
                PageLocation::Zeros => None,
                PageLocation::Stored { pack, slot } => {
                    Some((pack as usize, u64::from(slot) * PAGE))
                }
            },
        });
        let packs = self.packs.iter().map(|pack| path_of(pack)).collect();
        (!self.has_compressed_packs()).then(|| Layout { packs, patches: patches.collect() })
    }

    /// Writes a file that a clone can map in place of the template's memory. Blocks until it is
    /// synced.
    pub fn write_image(&self, template: &Template, path: &Path) -> Result<()> {
        let image = tempfile::NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
        let original = File::open(template.folder.join(files::MEMORY))?;
        pmem_base::sparse::copy(&original, image.as_file())?;
        self.write_into(image.as_file())?;
        image.as_file().set_permissions(Permissions::from_mode(0o444))?;
        image.as_file().sync_all()?;
        Ok(image.persist(path).map(drop)?)
    }
}

impl SnapshotStore {
    /// Adds a snapshot made of hard links to `files`. The caller must hold off garbage collection.
    /// Blocks until it is synced.
    pub fn install(&self, id: &str, files: &Files) -> Result<Arc<Snapshot>> {
        let (snapshot, mut linked, mut own) = (self.begin(id), BTreeMap::new(), Vec::new());
        if snapshot.folder.exists() {
            // It replaces a damaged one, whose packs are unknown.
            self.packs.forget_references();
        }
        for entry @ (path, file) in files {
            match path.split_once('/') {
                Some((PACKS, id)) if !id.contains('/') => {
                    drop(linked.insert(id, self.packs.link(id, file)?))
                }
                _ => own.push(entry),
            }
        }
        File::open(&self.packs.folder)?.sync_all()?;
        assemble(&snapshot.folder, [DISK].into_iter(), own.into_iter(), MANIFEST)?;
        let pack = |id: &String| linked.get(&**id).cloned().context("a pack is missing");
        self.finish(&snapshot, snapshot.pack_ids()?.iter().map(pack).collect::<Result<_>>()?);
        Ok(snapshot)
    }
}

fn path_of(pack: &Pack) -> String {
    format!("{PACKS}/{}", pack.id)
}

/// Fills `folder` with hard links to `files`. The file named `last` marks the folder as valid, so
/// it is linked only after everything else is synced.
fn assemble<'a>(
    folder: &Path,
    subfolders: impl Iterator<Item = &'a str>,
    files: impl Iterator<Item = &'a (String, PathBuf)> + Clone,
    last: &str,
) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    let mut folders = vec![folder.to_owned()];
    folders.extend(subfolders.map(|name| folder.join(name)));
    folders.iter().try_for_each(fs::create_dir)?;
    for is_last in [false, true] {
        for (path, file) in files.clone().filter(|(path, _)| (path == last) == is_last) {
            let to = folder.join(path);
            ensure!(
                to.parent().is_some_and(|parent| folders.iter().any(|it| it == parent)),
                "'{path}' is no file of a template or a snapshot"
            );
            fs::hard_link(file, to)?;
        }
        let synced = folders.iter().map(PathBuf::as_path).chain(folder.parent());
        synced.map(File::open).try_for_each(|folder| folder?.sync_all())?;
    }
    Ok(())
}
