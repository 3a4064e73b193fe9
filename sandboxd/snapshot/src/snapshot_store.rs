//! One team's snapshots and packs. Nothing is shared between snapshot stores.
//!
//! A pack is kept while a snapshot refers to it. A snapshot is kept while a handle to it exists or
//! the database refers to it. Deleting one takes two steps, mark and remove, with the database
//! query between them. Otherwise a reference could move between a handle and the database without
//! either check seeing it.
//!
//! ```text
//!  live --- mark_unused, if no handle ---> marked --- remove, if not in the database ---> gone
//!    ^----------------- get -----------------'
//! ```

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::Snapshot;
use crate::pack::{Digest, Pack, PackReader, PackWriter};
use crate::snapshot::Contents;

pub(crate) const PACKS: &str = "packs";
/// This covers 16 GiB of pages, in about 200 MiB. A fuller index is rebuilt from the newest half.
const MAX_INDEXED_PAGES: usize = 4 << 20;

#[derive(Debug)]
pub struct SnapshotStore {
    pub(crate) folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    snapshots: HashMap<String, Arc<Snapshot>>,
    marked: HashSet<String>,
    packs: HashMap<String, Arc<Pack>>,
    /// Locates stored pages by the first bytes of their digests. It is only a hint, and is loaded
    /// on first use.
    index: Option<Index>,
    /// How many entries of the index refer to deleted packs.
    dead_entries: usize,
    /// The packs that existed at startup. They are kept while any manifest is unreadable, because
    /// it might refer to them.
    pinned_packs: Vec<Arc<Pack>>,
}

/// A snapshot store's disk usage.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub snapshots: usize,
    pub stored_bytes: u64,
    /// What it would take if no snapshot shared a page or a layer, and nothing were compressed.
    pub unshared_bytes: u64,
    pub compressed_packs: usize,
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(stores: I) -> Self {
        stores.fold(Self::default(), |all, one| Self {
            snapshots: all.snapshots + one.snapshots,
            stored_bytes: all.stored_bytes + one.stored_bytes,
            unshared_bytes: all.unshared_bytes + one.unshared_bytes,
            compressed_packs: all.compressed_packs + one.compressed_packs,
        })
    }
}

type Index = HashMap<u64, (Weak<Pack>, u32)>;

fn key(digest: &Digest) -> u64 {
    u64::from_le_bytes(digest.as_chunks().0[0])
}

fn add_to_index(index: &mut Index, pack: &Arc<Pack>, digests: &[Digest]) {
    index.extend(
        digests.iter().zip(0..).map(|(digest, slot)| (key(digest), (Arc::downgrade(pack), slot))),
    );
}

impl SnapshotStore {
    /// Loads all snapshots and packs in `folder`, including unfinished ones. The first garbage
    /// collection removes those that nothing refers to.
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let (packs, mut state) = (folder.join(PACKS), State::default());
        let mut list = || -> io::Result<()> {
            if !packs.exists() {
                fs::create_dir_all(&packs)?;
                folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
            }
            let name = |entry: io::Result<fs::DirEntry>| {
                io::Result::Ok(entry?.file_name().to_string_lossy().into_owned())
            };
            for id in fs::read_dir(&packs)?.map(name) {
                let id = id?;
                state.packs.insert(id.clone(), Pack::new(&packs, &id));
            }
            for id in fs::read_dir(&folder)?
                .map(name)
                .filter(|id| !id.as_ref().is_ok_and(|id| id == PACKS))
            {
                let (id, mut pack) = (id?, |id: String| {
                    state.packs.entry(id).or_insert_with_key(|id| Pack::new(&packs, id)).clone()
                });
                let folder = folder.join(&id);
                let packs = Contents::read(&folder).ok().map(|contents| {
                    contents
                        .memory
                        .into_iter()
                        .flat_map(|memory| memory.packs)
                        .map(&mut pack)
                        .collect()
                });
                state.snapshots.insert(id.clone(), Snapshot::new(id, folder, packs).into());
            }
            Ok(())
        };
        list().with_context(|| format!("reading {}", folder.display()))?;
        state.pinned_packs = state.packs.values().cloned().collect();
        Ok(Arc::new(Self { folder, state: state.into() }))
    }

    pub fn get(&self, id: &str) -> Option<Arc<Snapshot>> {
        let mut state = self.state.lock();
        state.marked.remove(id);
        state.snapshots.get(id).cloned()
    }

    pub fn ids(&self) -> Vec<String> {
        self.state.lock().snapshots.keys().cloned().collect()
    }

    /// Marks the snapshots to which no handle exists, and returns their ids.
    pub fn mark_unused(&self) -> Vec<String> {
        let state = &mut *self.state.lock();
        let unused =
            state.snapshots.iter().filter(|(_, snapshot)| Arc::strong_count(snapshot) == 1);
        state.marked = unused.map(|(id, _)| id.clone()).collect();
        state.marked.iter().cloned().collect()
    }

    /// Removes the given snapshots if they are still marked, and then every unused pack. Blocks on
    /// disk I/O.
    ///
    /// The caller must have checked, after [`Self::mark_unused`], that the database doesn't refer
    /// to them.
    pub fn remove(&self, unreferenced: &[String]) -> io::Result<()> {
        for id in unreferenced {
            let mut state = self.state.lock();
            let snapshot = state.marked.remove(id).then(|| state.snapshots.remove(id)).flatten();
            drop(state);
            snapshot.map_or(Ok(()), |snapshot| fs::remove_dir_all(&snapshot.folder))?;
        }
        // Freeing a file's blocks is slow and happens at its last close, so the files are kept open
        // until the lock is released.
        let mut unlinked = Vec::new();
        let state = &mut *self.state.lock();
        if !state.pinned_packs.is_empty() && state.snapshots.values().all(|it| it.packs.is_some()) {
            state.pinned_packs = Vec::new();
        }
        for (_, pack) in state.packs.extract_if(|_, pack| Arc::strong_count(pack) == 1) {
            state.dead_entries += Arc::weak_count(&pack);
            if let Ok(file) = File::open(&pack.path) {
                fs::remove_file(&pack.path)?;
                unlinked.push(file);
            }
        }
        // Sweeping the index blocks all of the team's saves, so wait until half of it is dead.
        if let Some(index) = state.index.as_mut().filter(|it| state.dead_entries > it.len() / 2) {
            index.retain(|_, (pack, _)| pack.strong_count() > 0);
            index.shrink_to_fit();
            state.dead_entries = 0;
        }
        Ok(())
    }

    /// Compresses the packs that have not been read for `unused_for`. Blocks on disk I/O.
    pub fn compress(&self, unused_for: Duration) -> Result<()> {
        let is_cold = |pack: &Arc<Pack>| pack.last_used.lock().elapsed() >= unused_for;
        let all: Vec<_> = self.state.lock().packs.values().map(Arc::downgrade).collect();
        for pack in all.iter().filter_map(|pack| self.hold(pack)).filter(is_cold) {
            let compress = || -> Result<()> {
                let mut reader = PackReader::open(&pack)?;
                let opened_at = *pack.last_used.lock();
                if !reader.is_compressed() {
                    let compressed = reader.compress(&pack, &self.packs_folder())?;
                    // Whoever has opened the pack since then may be about to mount it, which fails
                    // if the file has been replaced.
                    let last_used = pack.last_used.lock();
                    if *last_used == opened_at {
                        compressed.persist(&pack.path)?;
                    }
                }
                Ok(())
            };
            // Opening it counts as a use, so a pack that fails doesn't hold up the others next
            // time.
            compress().with_context(|| format!("compressing {}", pack.path.display()))?;
        }
        Ok(())
    }

    /// Measures the store, blocking on disk I/O. Files may come and go meanwhile, so any that can't
    /// be read is left out.
    pub fn usage(&self) -> Usage {
        let (snapshots, packs): (Vec<_>, Vec<_>) = {
            let state = self.state.lock();
            (state.snapshots.values().cloned().collect(), state.packs.values().cloned().collect())
        };
        let is_compressed =
            |pack: &&Arc<Pack>| PackReader::open(pack).is_ok_and(|reader| reader.is_compressed());
        let files = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries
                .filter_map(|entry| entry.metadata().ok())
                .map(|file| (file.ino(), file.blocks() * 512))
        };
        let (mut stored, mut unshared_bytes) =
            (files(self.packs_folder()).collect::<HashMap<_, _>>(), 0);
        for snapshot in &snapshots {
            for (inode, bytes) in
                files(snapshot.folder.clone()).chain(files(snapshot.disk_folder()))
            {
                stored.insert(inode, bytes);
                unshared_bytes += bytes;
            }
            unshared_bytes += snapshot.memory().ok().flatten().map_or(0, |memory| memory.bytes());
        }
        Usage {
            snapshots: snapshots.len(),
            stored_bytes: stored.values().sum(),
            unshared_bytes,
            compressed_packs: packs.iter().filter(is_compressed).count(),
        }
    }

    pub(crate) fn packs_folder(&self) -> PathBuf {
        self.folder.join(PACKS)
    }

    pub(crate) fn new_folder(&self) -> io::Result<TempDir> {
        tempfile::Builder::new()
            .prefix(&uuid::Uuid::new_v4().to_string())
            .rand_bytes(0)
            .tempdir_in(&self.folder)
    }

    pub(crate) fn add(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let snapshot = Arc::new(snapshot);
        self.state.lock().snapshots.insert(snapshot.id.clone(), snapshot.clone());
        snapshot
    }

    pub(crate) fn add_pack(&self, writer: PackWriter) -> Result<Arc<Pack>> {
        let (id, digests) = (writer.id(), writer.digests.clone());
        let file = writer.finish()?;
        let state = &mut *self.state.lock();
        let pack = state
            .packs
            .entry(id)
            .or_insert_with_key(|id| Pack::new(&self.packs_folder(), id))
            .clone();
        file.persist(&pack.path)?;
        if let Some(index) = &mut state.index {
            add_to_index(index, &pack, &digests);
        }
        state.index.take_if(|index| index.len() > MAX_INDEXED_PAGES);
        Ok(pack)
    }

    /// Adds a pack from another node by a hard link. If the store already has the pack, it keeps
    /// its own file.
    pub(crate) fn link_pack(&self, id: &str, file: &std::path::Path) -> Result<Arc<Pack>> {
        let pack = {
            let new = |id: &String| Pack::new(&self.packs_folder(), id);
            self.state.lock().packs.entry(id.into()).or_insert_with_key(new).clone()
        };
        match fs::hard_link(file, &pack.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(pack),
            other => other?,
        }
        let digests = PackReader::open(&pack)?.digests(&pack)?;
        if let Some(index) = &mut self.state.lock().index {
            add_to_index(index, &pack, &digests);
        }
        Ok(pack)
    }

    pub(crate) fn find_page(&self, digest: &Digest) -> Option<(Arc<Pack>, u32)> {
        let state = self.state.lock();
        let (pack, slot) = state.index.as_ref()?.get(&key(digest))?;
        Some((pack.upgrade()?, *slot))
    }

    pub(crate) fn load_index(&self) {
        let mut packs: Vec<_> = match &*self.state.lock() {
            State { index: Some(_), .. } => return,
            state => state.packs.values().cloned().collect(),
        };
        packs.sort_by_cached_key(|pack| {
            std::cmp::Reverse(pack.path.metadata().and_then(|file| file.modified()).ok())
        });
        let mut index = Index::new();
        for pack in &packs {
            if index.len() < MAX_INDEXED_PAGES / 2
                && let Ok(digests) = PackReader::open(pack).and_then(|reader| reader.digests(pack))
            {
                add_to_index(&mut index, pack, &digests);
            }
        }
        self.state.lock().index.get_or_insert(index);
    }

    /// Upgrades a reference under the lock, so that it can't race with the pack's removal.
    fn hold(&self, pack: &Weak<Pack>) -> Option<Arc<Pack>> {
        let _state = self.state.lock();
        pack.upgrade()
    }
}
