//! One team's snapshots. Nothing is shared between snapshot stores. The folder is the list of them,
//! and only those that were used lately are in memory.
//!
//! A snapshot is kept while a handle to it exists or the database refers to it. Deleting one takes
//! two steps, mark and remove, with the database query between them. Otherwise a reference could
//! move between a handle and the database without either check seeing it.
//!
//! ```text
//!  live --- mark_unused, if no handle ---> marked --- remove, if not in the database ---> gone
//!    ^----------------- get -----------------'
//! ```
//!
//! A pass of garbage collection marks the snapshots that have had a handle since they were last
//! marked, and the next few in the folder. So its cost doesn't follow the number of snapshots, and
//! every one still has its turn. Only one pass may run at a time.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirEntry, File, ReadDir};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::Snapshot;
use crate::pack::Pack;
use crate::pack_store::{PACKS, PackStore, References};

/// How many of the folder's entries each pass looks at.
pub(crate) const SWEEP_BATCH: usize = 256;
/// How many snapshots stay open, since that remembers which of their files have been verified.
pub(crate) const MAX_OPEN: usize = 1024;

#[derive(Debug)]
pub struct SnapshotStore {
    pub(crate) folder: PathBuf,
    pub(crate) packs: Arc<PackStore>,
    state: Mutex<State>,
    sweep: Mutex<Sweep>,
    wants_full_sweep: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    open: HashMap<String, Open>,
    marked: HashSet<String>,
    /// The snapshot whose files are being deleted.
    removing: Option<String>,
    /// Those whose manifests could not be read when the references to packs were counted.
    unreadable: HashSet<String>,
}

#[derive(Debug)]
struct Open {
    snapshot: Arc<Snapshot>,
    stage: Stage,
    used_at: Instant,
    /// Whether it has had a handle since garbage collection last found it in use.
    may_be_garbage: bool,
}

/// Only garbage collection changes the counts of references to packs. Until it has seen a new
/// snapshot, that one keeps its packs by their handles.
#[derive(Debug)]
enum Stage {
    Unfinished,
    Uncounted(Vec<Arc<Pack>>),
    Counted,
}

/// How far garbage collection has come in the folder.
#[derive(Debug, Default)]
struct Sweep {
    entries: Option<ReadDir>,
    is_full: bool,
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

impl Open {
    fn new(snapshot: Arc<Snapshot>, stage: Stage) -> Self {
        Self { snapshot, stage, used_at: Instant::now(), may_be_garbage: true }
    }

    fn is_held(&self) -> bool {
        Arc::strong_count(&self.snapshot) > 1
    }

    fn is_counted(&self) -> bool {
        matches!(self.stage, Stage::Counted)
    }
}

/// Any other folder, such as an operator's copy of a snapshot, has no share in the counts of packs.
fn is_ours(id: &str) -> bool {
    id.parse::<uuid::Uuid>().is_ok()
}

/// The ids of the snapshots among a folder's entries.
fn ids_among(
    entries: impl Iterator<Item = io::Result<DirEntry>>,
) -> impl Iterator<Item = io::Result<String>> {
    let id = |entry: DirEntry| {
        let is_folder = entry.file_type().map_or(true, |kind| kind.is_dir());
        entry.file_name().into_string().ok().filter(|name| is_folder && name != PACKS)
    };
    entries.filter_map(move |entry| entry.map(id).transpose())
}

impl SnapshotStore {
    /// Creates `folder` if need be, and reads nothing in it. The first garbage collection removes
    /// the snapshots and packs that nothing refers to, such as unfinished ones.
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let packs = PackStore::new(&folder);
        let create = || {
            fs::create_dir_all(&packs.folder)?;
            folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
        };
        if !packs.folder.exists() {
            create().with_context(|| format!("creating {}", folder.display()))?;
        }
        let (state, sweep) = Default::default();
        Ok(Arc::new(Self { folder, packs, state, sweep, wants_full_sweep: true.into() }))
    }

    /// Once the handle is dropped, the next garbage collection checks whether it is still in use.
    pub fn get(&self, id: &str) -> Option<Arc<Snapshot>> {
        let state = &mut *self.state.lock();
        state.marked.remove(id);
        if !state.open.contains_key(id) && state.removing.as_deref() != Some(id) && self.has(id) {
            state.open.insert(id.into(), Open::new(self.handle(id), Stage::Counted));
        }
        let open = state.open.get_mut(id).filter(|it| !matches!(it.stage, Stage::Unfinished))?;
        (open.used_at, open.may_be_garbage) = (Instant::now(), true);
        Some(open.snapshot.clone())
    }

    /// Whether it has a folder for that snapshot.
    pub fn has(&self, id: &str) -> bool {
        !["", ".", "..", PACKS].contains(&id) && !id.contains('/') && self.folder.join(id).is_dir()
    }

    /// The ids of all snapshots, finished or not. Blocks on disk I/O.
    pub fn ids(&self) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
        fs::read_dir(&self.folder).map(ids_among)
    }

    /// Makes the next garbage collection look at every snapshot.
    pub fn request_full_sweep(&self) {
        self.wants_full_sweep.store(true, SeqCst);
    }

    /// Whether a full sweep has begun and has more to mark, so that another pass is due at once.
    pub fn is_in_full_sweep(&self) -> bool {
        self.sweep.lock().is_full
    }

    /// Marks some of the snapshots to which no handle exists, and returns their ids. Blocks on disk
    /// I/O.
    pub fn mark_unused(&self) -> io::Result<Vec<String>> {
        let swept = self.sweep_on()?;
        let state = &mut *self.state.lock();
        let used = state.open.iter().filter(|(_, it)| it.may_be_garbage).map(|(id, _)| id.clone());
        let is_unheld = |id: &String| !state.open.get(id).is_some_and(Open::is_held);
        state.marked = used.chain(swept).filter(is_unheld).collect();
        Ok(state.marked.iter().cloned().collect())
    }

    fn sweep_on(&self) -> io::Result<Vec<String>> {
        let sweep = &mut *self.sweep.lock();
        if !sweep.is_full && self.wants_full_sweep.swap(false, SeqCst) {
            *sweep = Sweep { entries: None, is_full: true };
        }
        let mut entries = sweep.entries.take().map_or_else(|| fs::read_dir(&self.folder), Ok)?;
        let ids: Vec<_> = ids_among(&mut entries).take(SWEEP_BATCH).collect::<io::Result<_>>()?;
        sweep.entries = (ids.len() == SWEEP_BATCH).then_some(entries);
        sweep.is_full &= sweep.entries.is_some();
        Ok(ids)
    }

    /// Removes the given snapshots if they are still marked, and then every unused pack. One that
    /// fails holds up no other. Blocks on disk I/O.
    ///
    /// The caller must have checked, after [`Self::mark_unused`], that the database doesn't refer
    /// to them. The other marked snapshots count as in use.
    pub fn remove(&self, unreferenced: &[String]) -> io::Result<()> {
        let removed = unreferenced.iter().map(|id| self.remove_one(id)).fold(Ok(()), Result::and);
        // A crash leaves snapshots with no manifest, and the count is best made without those.
        if !self.packs.knows_references() && !self.is_in_full_sweep() {
            self.count_references()?;
        }
        self.close_unused();
        removed.and(self.packs.close_unused())
    }

    fn remove_one(&self, id: &str) -> io::Result<()> {
        let mut state = self.state.lock();
        if !state.marked.remove(id) {
            return Ok(());
        }
        let (open, was_unreadable) = (state.open.remove(id), state.unreadable.remove(id));
        state.removing = Some(id.into());
        drop(state);
        let snapshot = self.handle(id);
        let is_counted =
            open.is_none_or(|it| it.is_counted()) && is_ours(id) && snapshot.folder.exists();
        let packs = if is_counted { snapshot.pack_ids().ok() } else { Some(Vec::new()) };
        let removed = match fs::remove_dir_all(&snapshot.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        };
        self.state.lock().removing = None;
        match packs.filter(|_| removed.is_ok() && !was_unreadable) {
            Some(packs) => packs.iter().for_each(|pack| self.packs.remove_reference(pack)),
            None => self.packs.forget_references(),
        }
        removed
    }

    /// Reads every manifest. It does so once after a start, and after a damaged snapshot has gone.
    fn count_references(&self) -> io::Result<()> {
        let (mut references, mut unreadable) = (References::default(), HashSet::new());
        for id in self.ids()? {
            let id = id?;
            if is_ours(&id) && self.state.lock().open.get(&id).is_none_or(Open::is_counted) {
                match self.handle(&id).pack_ids() {
                    Ok(packs) => packs.iter().for_each(|pack| references.add(pack)),
                    Err(_) => drop(unreadable.insert(id)),
                }
            }
        }
        self.packs.set_references(references, unreadable.is_empty())?;
        self.state.lock().unreadable = unreadable;
        Ok(())
    }

    /// Ends a pass: counts the new snapshots, and forgets those that were used longest ago.
    fn close_unused(&self) {
        let State { open, marked, .. } = &mut *self.state.lock();
        let marked = std::mem::take(marked);
        for (id, open) in open.iter_mut() {
            open.may_be_garbage &= !marked.contains(id);
            if let Stage::Uncounted(packs) = &open.stage {
                packs.iter().for_each(|pack| self.packs.add_reference(pack));
                open.stage = Stage::Counted;
            }
        }
        if open.len() > MAX_OPEN {
            let mut times: Vec<_> = open.values().map(|it| it.used_at).collect();
            let (_, &mut oldest_kept, _) = times.select_nth_unstable(open.len() - MAX_OPEN);
            open.retain(|_, it| it.may_be_garbage || !it.is_counted() || it.used_at >= oldest_kept);
        }
    }

    /// Compresses the packs that have not been read for `unused_for`. Blocks on disk I/O.
    pub fn compress(&self, unused_for: Duration) -> Result<()> {
        self.packs.compress(unused_for)
    }

    /// Measures the store, blocking on disk I/O. Files may come and go meanwhile, so any that can't
    /// be read is left out.
    pub fn usage(&self) -> Usage {
        let files = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries
                .filter_map(|entry| entry.metadata().ok())
                .map(|file| (file.ino(), file.blocks() * 512))
        };
        let mut stored: HashMap<_, _> = files(self.packs.folder.clone()).collect();
        let mut usage = Usage::default();
        for snapshot in self.ids().into_iter().flatten().flatten().map(|id| self.handle(&id)) {
            for (inode, bytes) in
                files(snapshot.folder.clone()).chain(files(snapshot.disk_folder()))
            {
                stored.insert(inode, bytes);
                usage.unshared_bytes += bytes;
            }
            usage.unshared_bytes += snapshot.memory().ok().flatten().map_or(0, |it| it.bytes());
            usage.snapshots += 1;
        }
        let packs = self.packs.names().into_iter().flatten().flatten();
        let compressed_packs = packs.filter(|id| self.packs.is_compressed(id)).count();
        Usage { stored_bytes: stored.values().sum(), compressed_packs, ..usage }
    }

    /// A snapshot's folder, and the packs that it uses. Blocks on disk I/O.
    pub fn paths_of(&self, id: &str) -> Vec<PathBuf> {
        let snapshot = self.handle(id);
        let packs = snapshot.pack_ids().unwrap_or_default().into_iter();
        packs.map(|id| self.packs.get(&id).path.clone()).chain([snapshot.folder.clone()]).collect()
    }

    /// A handle that the store doesn't know of, and that so keeps nothing.
    fn handle(&self, id: &str) -> Arc<Snapshot> {
        Snapshot::new(id.into(), self.folder.join(id), self.packs.clone()).into()
    }

    /// Holds an id, so that garbage collection leaves the snapshot alone while it is written.
    pub(crate) fn begin(&self, id: &str) -> Arc<Snapshot> {
        let (snapshot, state) = (self.handle(id), &mut *self.state.lock());
        state.marked.remove(id);
        state.open.insert(id.into(), Open::new(snapshot.clone(), Stage::Unfinished));
        snapshot
    }

    /// Begins a snapshot with a new id, and creates its folder.
    pub(crate) fn begin_new(&self) -> io::Result<(Arc<Snapshot>, TempDir)> {
        let snapshot = self.begin(&uuid::Uuid::new_v4().to_string());
        let folder =
            tempfile::Builder::new().prefix(&snapshot.id).rand_bytes(0).tempdir_in(&self.folder)?;
        Ok((snapshot, folder))
    }

    /// Makes a snapshot known whose files are all there.
    pub(crate) fn finish(&self, snapshot: &Arc<Snapshot>, packs: Vec<Arc<Pack>>) {
        let open = Open::new(snapshot.clone(), Stage::Uncounted(packs));
        self.state.lock().open.insert(snapshot.id.clone(), open);
    }

    #[cfg(test)]
    pub(crate) fn open_count(&self) -> usize {
        self.state.lock().open.len()
    }
}
