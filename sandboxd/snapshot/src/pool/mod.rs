//! The files that guests map, each in the fastest tier that has room for it.
//!
//! The pool is a cache. It holds *copies* of templates' files, and *images*, each of which is a
//! snapshot's complete memory in one file that its clones share. The originals stay in the data
//! folder, so a tier can be lost safely whenever no guest maps it.

mod tier;

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

pub use self::tier::{Tier, TierKind, TierSettings};
use crate::page::{PAGE, PAGE_BYTES};
use crate::{SavedMemory, Template, files};

const COPY_PREFIX: &str = "template-";
const IMAGE_PREFIX: &str = "snapshot-";
pub(crate) const PART_SUFFIX: &str = "-working-set";
const HALF_LIFE: Duration = Duration::from_secs(600);

/// A file in a tier. It counts against the tier's capacity until it is evicted and no guest maps
/// it.
#[derive(Debug)]
pub struct TierFile {
    pub path: PathBuf,
    inode: u64,
    tier: usize,
    bytes: u64,
    used: Arc<AtomicU64>,
    is_evicted: AtomicBool,
}

impl TierFile {
    /// Wraps a file that is in no tier. The pool never counts or deletes it.
    pub fn outside(path: PathBuf) -> Arc<Self> {
        let (used, is_evicted) = (Arc::default(), false.into());
        Arc::new(Self { path, inode: 0, tier: 0, bytes: 0, used, is_evicted })
    }
}

impl Drop for TierFile {
    fn drop(&mut self) {
        // A later copy may have taken its name.
        if *self.is_evicted.get_mut()
            && self.path.metadata().is_ok_and(|file| file.ino() == self.inode)
        {
            // If this fails, the file is found and counted at the next start.
            let _ = fs::remove_file(&self.path);
        }
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[derive(Debug)]
struct Entry {
    /// The use count as of `last_used`. Each use decays by half every `HALF_LIFE`.
    uses: f64,
    last_used: Instant,
    tier_file: Option<Arc<TierFile>>,
    filling: Arc<Mutex<()>>,
}

impl Default for Entry {
    fn default() -> Self {
        Self { uses: 0.0, last_used: Instant::now(), tier_file: None, filling: Arc::default() }
    }
}

impl Entry {
    fn heat(&self) -> f64 {
        self.uses * 0.5_f64.powf(self.last_used.elapsed().div_duration_f64(HALF_LIFE))
    }

    fn unmapped(&self) -> Option<&TierFile> {
        self.tier_file
            .as_ref()
            .filter(|tier_file| Arc::strong_count(tier_file) == 1)
            .map(Arc::as_ref)
    }

    fn evict(&mut self) -> Option<Arc<TierFile>> {
        self.tier_file.take().inspect(|tier_file| tier_file.is_evicted.store(true, Relaxed))
    }
}

#[derive(Clone, Copy)]
enum Size<'a> {
    /// The original's data, plus this many bytes.
    WholeAnd(u64),
    Only(&'a [Range<u64>]),
}

#[derive(Debug)]
pub struct TierPool {
    tiers: Vec<(Tier, Arc<AtomicU64>)>,
    entries: Mutex<HashMap<String, Entry>>,
}

impl TierPool {
    /// For a file of a tier, the id of the snapshot or the inode of the file that it is a copy of.
    pub fn original_of(file_name: &str) -> Option<&str> {
        let inode = || file_name.strip_prefix(COPY_PREFIX)?.split('-').next();
        file_name.strip_prefix(IMAGE_PREFIX).or_else(inode)
    }

    /// Opens the pool. Copies from the last run are kept, because they were synced. Images were not
    /// synced, and are deleted.
    pub fn open(tiers: Vec<Tier>) -> Result<Self> {
        tiers.iter().try_for_each(Tier::prepare)?;
        let pool = Self {
            tiers: tiers.into_iter().map(|tier| (tier, Arc::default())).collect(),
            entries: Mutex::default(),
        };
        for (number, (tier, _)) in pool.tiers.iter().enumerate() {
            for file in fs::read_dir(&tier.folder)? {
                let (file, mut entries) = (file?, pool.entries.lock());
                let key = file.file_name().to_string_lossy().into_owned();
                if key.starts_with(COPY_PREFIX) && !entries.contains_key(&key) {
                    let mut tier_file =
                        pool.charge_space(number, &key, file.metadata()?.blocks() * 512);
                    tier_file.inode = file.metadata()?.ino();
                    entries.entry(key).or_default().tier_file = Some(Arc::new(tier_file));
                } else {
                    fs::remove_file(file.path())
                        .with_context(|| format!("removing {}", file.path().display()))?;
                }
            }
        }
        Ok(pool)
    }

    pub fn has_tiers(&self) -> bool {
        self.tiers.len() > 1
    }

    /// The copy of one of a template's files, if there is one. This counts as a use.
    pub fn copy_of(&self, original: &Path) -> Result<Option<Arc<TierFile>>> {
        Ok(self.note_use(&copy_key(original)?))
    }

    /// Copies a file to a faster tier if it is used often enough, and returns whether it did.
    /// Blocks during the copy.
    pub fn promote(&self, original: &Path) -> Result<bool> {
        let key = copy_key(original)?;
        let fill = |copy: &File| {
            let original = File::open(original)?;
            copy_data(&original, copy)?;
            // Guests map the copy from now on.
            fadvise(&original, 0, None, Advice::DontNeed)?;
            Ok(copy.sync_all()?)
        };
        let tier_file =
            self.create_in_tier(&key, self.tier_of(&key), original, Size::WholeAnd(0), fill);
        Ok(tier_file
            .with_context(|| format!("copying {} to the pool", original.display()))?
            .is_some())
    }

    /// The partial copy of a file, if it is in a faster tier than the full copy. This counts as a
    /// use.
    pub fn part_of(&self, original: &Path) -> Result<Option<Arc<TierFile>>> {
        let key = copy_key(original)?;
        Ok(self
            .note_use(&format!("{key}{PART_SUFFIX}"))
            .filter(|part| part.tier < self.tier_of(&key)))
    }

    /// Like [`Self::promote`], but copies only `pages`, for a tier that is too small for the whole
    /// file.
    pub fn promote_part(&self, original: &Path, pages: &[Range<u64>]) -> Result<bool> {
        let whole = copy_key(original)?;
        let key = format!("{whole}{PART_SUFFIX}");
        let fill = |copy: &File| {
            let (original, mut page) = (File::open(original)?, [0; PAGE_BYTES]);
            for number in pages.iter().cloned().flatten() {
                original.read_exact_at(&mut page, number * PAGE)?;
                copy.write_all_at(&page, number * PAGE)?;
            }
            Ok(copy.sync_all()?)
        };
        Ok(self
            .create_in_tier(
                &key,
                self.tier_of(&whole).min(self.tier_of(&key)),
                original,
                Size::Only(pages),
                fill,
            )?
            .is_some())
    }

    /// Returns the image of a snapshot's memory. Blocks while it is written, if there is none yet.
    pub fn image(&self, template: &Template, memory: &SavedMemory) -> Result<Arc<TierFile>> {
        let key = format!("{IMAGE_PREFIX}{}", memory.snapshot);
        let filling = self.entries.lock().entry(key.clone()).or_default().filling.clone();
        let _guard = filling.lock();
        if let Some(image) = self.note_use(&key) {
            return Ok(image);
        }
        let original = template.folder.join(files::MEMORY);
        let fill = |image: &File| {
            copy_data(&File::open(&original)?, image).context("copying the template's memory")?;
            memory.write_into(image)
        };
        self.create_in_tier(
            &key,
            self.tiers.len(),
            &original,
            Size::WholeAnd(memory.bytes()),
            fill,
        )?
        .context("the pool has no room")
    }

    /// Evicts each image that no guest maps, unless it was used lately and its snapshot `exists`.
    pub fn trim_images(&self, unused_for: Duration, exists: impl Fn(&str) -> bool) {
        self.evict_where(|key, entry| {
            key.strip_prefix(IMAGE_PREFIX)
                .is_some_and(|id| entry.last_used.elapsed() >= unused_for || !exists(id))
        });
    }

    /// Evicts every copy whose original is not in `originals`.
    pub fn trim_copies(&self, originals: &[PathBuf]) {
        let keys: Vec<_> =
            originals.iter().filter_map(|original| copy_key(original).ok()).collect();
        self.evict_where(|key, _| {
            key.starts_with(COPY_PREFIX)
                && !keys.iter().any(|kept| kept == key.trim_end_matches(PART_SUFFIX))
        });
    }

    fn evict_where(&self, is_unwanted: impl Fn(&str, &Entry) -> bool) {
        let is_idle = |entry: &Entry| {
            Arc::strong_count(&entry.filling) == 1
                && (entry.tier_file.is_none() || entry.unmapped().is_some())
        };
        let gone: Vec<_> = self
            .entries
            .lock()
            .extract_if(|key, entry| is_idle(entry) && is_unwanted(key, entry))
            .collect();
        gone.into_iter().for_each(|(_, mut entry)| drop(entry.evict()));
    }

    fn tier_of(&self, key: &str) -> usize {
        let tier =
            self.entries.lock().get(key).and_then(|entry| Some(entry.tier_file.as_ref()?.tier));
        tier.unwrap_or(self.tiers.len() - 1)
    }

    fn note_use(&self, key: &str) -> Option<Arc<TierFile>> {
        let mut entries = self.entries.lock();
        let entry = entries.entry(key.to_owned()).or_default();
        (entry.uses, entry.last_used) = (entry.heat() + 1.0, Instant::now());
        entry.tier_file.clone()
    }

    /// Creates a file with the length of `original` in the first of the fastest `tiers` tiers that
    /// has room, and fills it.
    fn create_in_tier(
        &self,
        key: &str,
        tiers: usize,
        original: &Path,
        size: Size,
        fill: impl Fn(&File) -> Result<()>,
    ) -> Result<Option<Arc<TierFile>>> {
        let original = original.metadata()?;
        let whole = Vec::from_iter(std::iter::once(0..original.len().div_ceil(PAGE)));
        for (number, (tier, _)) in self.tiers.iter().enumerate().take(tiers) {
            let (bytes, allocated) = match size {
                Size::Only(pages) => {
                    (pages.iter().map(|pages| (pages.end - pages.start) * PAGE).sum(), pages)
                }
                Size::WholeAnd(_) if tier.is_volatile() => (original.len(), &whole[..]),
                Size::WholeAnd(more) => (original.blocks() * 512 + more, &whole[..]),
            };
            let Some(mut tier_file) = self.reserve_space(number, key, bytes) else {
                continue;
            };
            let write = || -> Result<u64> {
                let file = NamedTempFile::new_in(&tier.folder)?;
                file.as_file().set_len(original.len())?;
                tier.allocate(file.as_file(), allocated)?;
                fill(file.as_file())?;
                file.as_file().set_permissions(Permissions::from_mode(0o444))?;
                Ok(file.persist(&tier_file.path)?.metadata()?.ino())
            };
            let is_full = |error: &anyhow::Error| {
                error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::StorageFull)
            };
            tier_file.inode = match write() {
                // Other programs may have filled the tier's file system.
                Err(error) if is_full(&error) && tier.capacity.is_some() => continue,
                other => other?,
            };
            let (tier_file, mut entries) = (Arc::new(tier_file), self.entries.lock());
            let entry = entries.entry(key.to_owned()).or_default();
            let _slower = entry.evict();
            entry.tier_file = Some(tier_file.clone());
            return Ok(Some(tier_file));
        }
        Ok(None)
    }

    /// Reserves `bytes` in a tier, evicting files if necessary. A file is evicted only if no guest
    /// maps it and the new file is at least twice as hot, so that two files don't keep replacing
    /// each other.
    fn reserve_space(&self, number: usize, key: &str, bytes: u64) -> Option<TierFile> {
        let ((tier, used), mut entries) = (&self.tiers[number], self.entries.lock());
        let heat = entries.get(key).map_or(0.0, Entry::heat);
        let mut lacking =
            (used.load(Relaxed) + bytes).saturating_sub(tier.capacity.unwrap_or(u64::MAX));
        let mut colder: Vec<_> =
            entries.values_mut().filter(|entry| entry.heat() * 2.0 <= heat).collect();
        colder.sort_by(|a, b| a.heat().total_cmp(&b.heat()));
        colder.retain(|entry| {
            let tier_file =
                entry.unmapped().filter(|tier_file| tier_file.tier == number && lacking > 0);
            tier_file
                .inspect(|tier_file| lacking = lacking.saturating_sub(tier_file.bytes))
                .is_some()
        });
        (lacking == 0).then(|| {
            colder.into_iter().for_each(|entry| drop(entry.evict()));
            self.charge_space(number, key, bytes)
        })
    }

    fn charge_space(&self, tier: usize, key: &str, bytes: u64) -> TierFile {
        let (Tier { folder, .. }, used) = &self.tiers[tier];
        used.fetch_add(bytes, Relaxed);
        TierFile {
            path: folder.join(key),
            inode: 0,
            tier,
            bytes,
            used: used.clone(),
            is_evicted: false.into(),
        }
    }
}

/// Names a copy after its original's inode, so that builds with hard links to one file share the
/// copy. A template's files never change.
fn copy_key(original: &Path) -> Result<String> {
    let (file, name) = (original.metadata()?, original.file_name().unwrap_or_default());
    Ok(format!(
        "{COPY_PREFIX}{}-{}.{}-{}",
        file.ino(),
        file.mtime(),
        file.mtime_nsec(),
        name.display()
    ))
}

/// Copies a sparse file's data and skips its holes.
fn copy_data(mut from: &File, mut to: &File) -> io::Result<()> {
    for std::ops::Range { start, end } in pmem_base::sparse::data(from)? {
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_file_takes_the_place_of_a_cold_one_that_nobody_maps() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().join(name);
        let tier = |name| {
            fs::create_dir(at(name)).unwrap();
            TierSettings { kind: TierKind::Disk, path: at(name), size_mib: 1, node: None }
        };
        let settings = ["fast", "slow"].map(tier);
        let open = || TierPool::open(Tier::list(&settings, &at("home"))).unwrap();
        let [cold, hot] = ["cold", "hot"]
            .map(|name| fs::write(at(name), name.repeat(200_000)).map(|()| at(name)).unwrap());
        let lies_in = |pool: &TierPool, file, tier| {
            pool.copy_of(file).unwrap().is_some_and(|copy| copy.path.starts_with(at(tier)))
        };

        let pool = open();
        assert!(pool.promote(&cold).unwrap());
        let mapped = pool.copy_of(&cold).unwrap().unwrap();
        (0..9).for_each(|_| drop(pool.copy_of(&hot)));
        assert!(pool.promote(&hot).unwrap() && lies_in(&pool, &hot, "slow"));
        drop(mapped);
        assert!(pool.promote(&hot).unwrap() && lies_in(&pool, &hot, "fast"));
        assert!(pool.promote(&cold).unwrap() && !pool.promote(&cold).unwrap());

        drop(pool);
        let pool = open();
        assert!(lies_in(&pool, &hot, "fast") && lies_in(&pool, &cold, "slow"));
        let copy = pool.copy_of(&hot).unwrap().unwrap().path.clone();
        assert!(fs::read(&copy).unwrap() == fs::read(&hot).unwrap());
        pool.trim_copies(&[cold]);
        assert!(!copy.exists());
    }
}
