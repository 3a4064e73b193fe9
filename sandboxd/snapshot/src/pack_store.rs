//! One team's packs. A pack is kept while a handle to it exists, or a snapshot that has been
//! counted refers to it. Of a pack that nobody is using, only that count is in memory.

use std::collections::{BinaryHeap, HashMap};
use std::fs::{self, File, FileTimes};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use sandboxd_sys::lease;
use tempfile::NamedTempFile;

use crate::pack::{Digest, FileVersion, Pack, PackReader, PackWriter};
use crate::page_index::{self, PageIndex};

/// The name of their folder, among a team's snapshots or in another node's snapshot.
pub(crate) const PACKS: &str = "packs";
/// A team that saves nothing for this long has no index in memory.
const INDEX_KEPT_FOR: Duration = Duration::from_secs(600);
/// When more packs than this have been verified, each is verified again at its next use.
const MAX_VERIFIED: usize = 16384;

#[derive(Debug)]
pub(crate) struct PackStore {
    pub folder: PathBuf,
    /// Tells the files that are being written from those that an earlier daemon has left.
    temporary_prefix: String,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    open: HashMap<String, Arc<Pack>>,
    /// While this is unknown, no pack is deleted.
    references: Option<References>,
    /// With the time of its last use.
    index: Option<(PageIndex, Instant)>,
    /// The packs of the index that was last dropped, oldest first.
    last_indexed: Option<Vec<String>>,
    verified: HashMap<FileVersion, Verified>,
}

/// How much of a pack's file is known to be sound.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Verified {
    Digests,
    Pages,
}

/// How many snapshots refer to each pack. Packs whose ids have the same hash share a count, which
/// can only keep them longer.
#[derive(Debug, Default)]
pub(crate) struct References {
    hasher: RandomState,
    counts: HashMap<u64, u32>,
}

impl References {
    pub fn add(&mut self, pack: &str) {
        *self.counts.entry(self.hasher.hash_one(pack)).or_default() += 1;
    }

    fn remove(&mut self, pack: &str) {
        let key = self.hasher.hash_one(pack);
        if let Some(count @ 2..) = self.counts.remove(&key) {
            self.counts.insert(key, count - 1);
        }
    }

    fn has(&self, pack: &str) -> bool {
        self.counts.contains_key(&self.hasher.hash_one(pack))
    }
}

impl PackStore {
    pub fn new(parent: &Path) -> Arc<Self> {
        let temporary_prefix = format!(".tmp-{}-", uuid::Uuid::new_v4().simple());
        Arc::new(Self { folder: parent.join(PACKS), temporary_prefix, state: Mutex::default() })
    }

    /// A handle to a pack, which need not exist.
    pub fn get(&self, id: &str) -> Arc<Pack> {
        self.get_in(&mut self.state.lock(), id)
    }

    fn get_in(&self, state: &mut State, id: &str) -> Arc<Pack> {
        match state.open.get(id) {
            Some(pack) => pack.clone(),
            None => state.open.entry(id.into()).or_insert(Pack::new(&self.folder, id)).clone(),
        }
    }

    /// The names of the files, without those that are being written.
    pub fn names(&self) -> io::Result<impl Iterator<Item = io::Result<String>>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = fs::read_dir(&self.folder)?.map(move |entry| entry.map(name));
        Ok(names
            .filter(|name| !name.as_ref().is_ok_and(|it| it.starts_with(&self.temporary_prefix))))
    }

    pub fn temporary_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(&self.temporary_prefix, &self.folder)
    }

    pub fn add(&self, writer: PackWriter) -> Result<Arc<Pack>> {
        let (pack, digests) = (self.get(&writer.id()), writer.digests.clone());
        // Whoever maps it soon gets the very pages that were hashed, from the page cache.
        let level = if writer.read_soon { Verified::Pages } else { Verified::Digests };
        writer.finish()?.persist(&pack.path)?;
        self.verify_once(&PackReader::peek(&pack.path)?, level, || Ok(()))?;
        self.add_to_index(&pack, &digests);
        Ok(pack)
    }

    pub fn open_with_valid_digests(&self, pack: &Pack) -> Result<PackReader> {
        let reader = PackReader::open(pack)?;
        self.verify_once(&reader, Verified::Digests, || reader.digests(pack).map(drop))?;
        Ok(reader)
    }

    /// Reads the whole pack, unless that has been done since its file last changed.
    pub fn verify(&self, pack: &Pack, reader: &PackReader) -> Result<()> {
        let _one_at_a_time = pack.verifying.lock();
        self.verify_once(reader, Verified::Pages, || reader.verify(pack))
    }

    fn verify_once(
        &self,
        reader: &PackReader,
        level: Verified,
        verify: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let version = reader.version()?;
        if self.state.lock().verified.get(&version).is_some_and(|known| *known >= level) {
            return Ok(());
        }
        verify()?;
        let verified = &mut self.state.lock().verified;
        if verified.len() >= MAX_VERIFIED {
            verified.clear();
        }
        verified.insert(version, level);
        Ok(())
    }

    /// Adds a pack from another node by a hard link. If the store already has the pack, it keeps
    /// its own file.
    pub fn link(&self, id: &str, file: &Path) -> Result<Arc<Pack>> {
        let pack = self.get(id);
        match fs::hard_link(file, &pack.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(pack),
            other => other?,
        }
        self.add_to_index(&pack, &PackReader::open(&pack)?.digests(&pack)?);
        Ok(pack)
    }

    /// Returns what finds a page among the team's newest packs, and among `also`.
    pub fn page_finder(&self, also: Vec<String>) -> impl Fn(&Digest) -> Option<(Arc<Pack>, u32)> {
        let (indexed, mut extra) = (self.load_index(), PageIndex::default());
        for id in also.iter().filter(|id| !indexed.contains(id)) {
            extra.add(id, &self.digests(id));
        }
        move |digest| {
            let state = &mut *self.state.lock();
            let newest = || state.index.as_ref()?.0.find(digest);
            let (id, slot) = extra.find(digest).or_else(newest)?;
            let id = id.to_owned();
            Some((self.get_in(state, &id), slot))
        }
    }

    /// Returns the packs that the index has.
    fn load_index(&self) -> Vec<String> {
        let last_indexed = match &mut *self.state.lock() {
            State { index: Some((index, used_at)), .. } => {
                *used_at = Instant::now();
                return index.packs().cloned().collect();
            }
            state => state.last_indexed.take(),
        };
        let mut index = PageIndex::default();
        for id in last_indexed.unwrap_or_else(|| self.newest()) {
            index.add_within_limits(&id, &self.digests(&id));
        }
        let state = &mut *self.state.lock();
        state.index.get_or_insert((index, Instant::now())).0.packs().cloned().collect()
    }

    /// As many packs as an index takes, oldest first.
    fn newest(&self) -> Vec<String> {
        let (mut youngest, now) = (BinaryHeap::new(), SystemTime::now());
        for id in self.names().into_iter().flatten().flatten() {
            if let Ok(time) = self.folder.join(&id).metadata().and_then(|file| file.modified()) {
                youngest.push((now.duration_since(time).unwrap_or_default(), id));
            }
            if youngest.len() > page_index::MAX_PACKS {
                youngest.pop();
            }
        }
        youngest.into_sorted_vec().into_iter().rev().map(|(_, id)| id).collect()
    }

    /// A pack that can't be read has none.
    fn digests(&self, id: &str) -> Vec<Digest> {
        let pack = Pack::new(&self.folder, id);
        PackReader::peek(&pack.path).and_then(|reader| reader.digests(&pack)).unwrap_or_default()
    }

    fn add_to_index(&self, pack: &Pack, digests: &[Digest]) {
        if let Some((index, _)) = &mut self.state.lock().index {
            index.add_within_limits(&pack.id, digests);
        }
    }

    pub fn knows_references(&self) -> bool {
        self.state.lock().references.is_some()
    }

    pub fn forget_references(&self) {
        self.state.lock().references = None;
    }

    /// Takes a new count. Unless that `is_complete`, every pack that there is now stays.
    pub fn set_references(&self, mut references: References, is_complete: bool) -> io::Result<()> {
        for id in self.names()? {
            match id? {
                id if !is_complete => references.add(&id),
                // It is deleted when it is closed, unless it is a new snapshot's.
                id if !references.has(&id) => drop(self.get(&id)),
                _ => {}
            }
        }
        self.state.lock().references = Some(references);
        Ok(())
    }

    pub fn add_reference(&self, pack: &Pack) {
        self.state.lock().references.iter_mut().for_each(|all| all.add(&pack.id));
    }

    /// If that was the last one, [`Self::close_unused`] deletes the pack.
    pub fn remove_reference(&self, id: &str) {
        let state = &mut *self.state.lock();
        state.references.iter_mut().for_each(|all| all.remove(id));
        self.get_in(state, id);
    }

    /// Forgets the packs to which no handle exists, and deletes those of them that no snapshot
    /// refers to. Blocks on disk I/O.
    pub fn close_unused(&self) -> io::Result<()> {
        let ids: Vec<_> = self.state.lock().open.keys().cloned().collect();
        let closed =
            ids.iter().map(|id| self.close_if_unused(id).map(drop)).fold(Ok(()), Result::and);
        let state = &mut *self.state.lock();
        state.open.shrink_to_fit();
        if let Some((index, _)) = state.index.take_if(|it| it.1.elapsed() > INDEX_KEPT_FOR) {
            state.last_indexed = Some(index.packs().cloned().collect());
        }
        closed
    }

    /// Freeing a file's blocks is slow and happens at its last close, so the file is returned, to
    /// be closed when the lock has been released.
    fn close_if_unused(&self, id: &str) -> io::Result<Option<File>> {
        let state = &mut *self.state.lock();
        let is_unused = state.open.get(id).is_some_and(|pack| Arc::strong_count(pack) == 1);
        let Some(pack) = is_unused.then(|| state.open.remove(id)).flatten() else {
            return Ok(None);
        };
        let file = File::open(&pack.path).ok();
        if state.references.as_ref().is_some_and(|all| !all.has(id)) {
            state.index.iter_mut().for_each(|(index, _)| index.remove(id));
            let version = PackReader::peek(&pack.path).ok().and_then(|it| it.version().ok());
            version.map(|version| state.verified.remove(&version));
            file.iter().try_for_each(|_| fs::remove_file(&pack.path))?;
        } else if let (Some(file), Some(time)) = (&file, *pack.last_used.lock()) {
            // This is only a hint for compression.
            let _ = file.set_times(FileTimes::new().set_accessed(time));
        }
        Ok(file)
    }

    /// Compresses the packs that have not been read for `unused_for`. One that fails holds up no
    /// other. Blocks on disk I/O.
    pub fn compress(&self, unused_for: Duration) -> Result<()> {
        let mut result = Ok(());
        for id in self.names()? {
            let id = id?;
            if !id.starts_with('.') && !self.is_compressed(&id) {
                let compressed = self.compress_if_cold(&self.get(&id), unused_for);
                let path = self.folder.join(&id);
                result = result
                    .and(compressed.with_context(|| format!("compressing {}", path.display())));
                self.close_if_unused(&id)?;
            }
        }
        result
    }

    fn compress_if_cold(&self, pack: &Pack, unused_for: Duration) -> Result<()> {
        let file = match pack.path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let read_at = *pack.last_used.lock();
        let used_at = file.accessed()?.max(file.modified()?);
        if read_at.unwrap_or(used_at).elapsed().unwrap_or_default() < unused_for {
            return Ok(());
        }
        // A VMM that maps it would keep the file beside its compressed copy.
        if lease::is_open_elsewhere(&File::open(&pack.path)?) {
            return Ok(());
        }
        let reader = PackReader::open(pack)?;
        let opened_at = *pack.last_used.lock();
        let compressed = reader.compress(pack, self.temporary_file()?)?;
        // Whoever has opened the pack since then may be about to mount it, which fails if the file
        // has been replaced.
        let last_used = pack.last_used.lock();
        if *last_used == opened_at {
            compressed.persist(&pack.path)?;
        }
        Ok(())
    }

    /// This doesn't count as a use of the pack.
    pub fn is_compressed(&self, id: &str) -> bool {
        PackReader::peek(&self.folder.join(id)).is_ok_and(|reader| reader.is_compressed())
    }
}
