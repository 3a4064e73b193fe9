//! A memory device that several hosts have at once, as by CXL. It holds one copy of each template's
//! memory and layers, which the guests of all those hosts map in place.
//!
//! No file system can be mounted for writing twice, so each file has an extent with an erofs image
//! to itself. One node writes it, and nobody changes it afterwards. The database has the extents and
//! their users. A node becomes a user before its kernel can reach an extent, and stays one until the
//! kernel has let go of it. So space is reused only when no host maps it or may still write it.

mod disk;
mod header;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pmem_base::PMEM_ALIGNMENT;
use rustix::fs::{Advice, fadvise};
use sandboxd_store::Store;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::spawn_blocking;

use self::disk::Disk;
pub use self::header::format_device;
use self::header::{HEADER_BYTES, Header};
use crate::file_store::{FileStore, TABLES};

/// How soon it notices that another node has written a file, or has made room for one.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// For an image's own blocks.
const OVERHEAD_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub struct SharedDevice {
    id: String,
    disk: Arc<Disk>,
    store: Store,
    /// Held for any change to mounts and users. It has the time of the last update.
    changing: Mutex<Option<Instant>>,
    /// Held for as long as a thread writes, even if its caller has gone.
    writing: Arc<Mutex<()>>,
    has_changed: AtomicBool,
}

impl SharedDevice {
    /// Returns none for a blank device, which is what a power cut may leave.
    pub fn open(
        path: &Path,
        mounts: PathBuf,
        cluster_id: &str,
        store: Store,
    ) -> Result<Option<Self>> {
        let open = || {
            let disk = Disk::open(path, mounts)?;
            let Some(header) = Header::read(&disk.file)? else {
                tracing::warn!(
                    "{} is blank, and unused until `sandboxd node format-device` and a restart",
                    path.display()
                );
                return Ok(None);
            };
            ensure!(
                header.cluster_id == cluster_id,
                "it is another cluster's; if that has gone, zero its first 2 MiB"
            );
            let (changing, writing) = Default::default();
            Ok(Some(Self {
                id: header.id,
                disk: disk.into(),
                store,
                changing,
                writing,
                has_changed: true.into(),
            }))
        };
        open().with_context(|| format!("opening {} (cluster.shared_device)", path.display()))
    }

    pub fn copy_of(&self, file: &str) -> Option<PathBuf> {
        Some(self.disk.path_of(file)).filter(|path| path.exists())
    }

    /// Says that this node has gained or lost a template.
    pub fn note_change(&self) {
        self.has_changed.store(true, SeqCst);
    }

    /// Mounts those of these files that the device has. This node must be a replica of their template.
    pub async fn attach(&self, files: &[String]) -> Result<()> {
        let _alone = self.changing.lock().await;
        for file in files.iter().filter(|file| self.copy_of(file).is_none()) {
            self.store.use_extent(&self.id, file).await?;
        }
        let mut extents = self.store.own_extents(&self.id).await?;
        extents.retain(|it| it.is_written && files.contains(&it.file));
        extents.retain(|it| self.copy_of(&it.file).is_none());
        if extents.is_empty() {
            return Ok(());
        }
        self.check_header().await?;
        self.on_disk(move |disk| extents.iter().map(|it| disk.mount(it)).fold(Ok(()), Result::and))
            .await
    }

    /// Whether it is time for [`Self::update`], and whether that is because of a change.
    pub async fn is_due(&self) -> Option<bool> {
        let has_changed = self.has_changed.swap(false, SeqCst);
        let is_late = self.changing.lock().await.is_none_or(|at| at.elapsed() > RETRY_INTERVAL);
        (has_changed || is_late).then_some(has_changed)
    }

    /// Releases what this node no longer needs, and puts these files of its own on the device.
    pub async fn update(
        &self,
        files: &[String],
        file_store: &FileStore,
        has_changed: bool,
    ) -> Result<()> {
        let writing = Arc::new(self.writing.clone().lock_owned().await);
        self.release(false, &writing).await?;
        let missing = Vec::from_iter(files.iter().filter(|it| self.copy_of(it).is_none()).cloned());
        let mut result = Ok(());
        for file in &missing {
            result = result.and(self.write(file, file_store, &writing).await);
        }
        result = result.and(self.attach(&missing).await);
        // Fetching, hashing and uploading have left the node's own copies in the page cache.
        let shared = files
            .iter()
            .filter(|it| (has_changed || missing.contains(it)) && self.copy_of(it).is_some());
        let paths = Vec::from_iter(shared.map(|file| file_store.path(file, "")));
        let evict = |path| anyhow::Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?);
        result.and(spawn_blocking(move || paths.into_iter().try_for_each(evict)).await?)
    }

    async fn write(
        &self,
        file: &str,
        file_store: &FileStore,
        writing: &Arc<OwnedMutexGuard<()>>,
    ) -> Result<()> {
        let length = |suffix| file_store.path(file, suffix).metadata().map(|it| it.len());
        let bytes =
            (length("")? + length(TABLES)? + OVERHEAD_BYTES).next_multiple_of(PMEM_ALIGNMENT);
        let within = HEADER_BYTES as u64..self.disk.bytes;
        let Some(extent) = self.store.allocate_extent(&self.id, within, file, bytes).await? else {
            return Ok(());
        };
        self.check_header().await?;
        let (id, file_store, writing) = (extent.id.clone(), file_store.clone(), writing.clone());
        self.on_disk(move |disk| (disk.write(&extent, &file_store), writing).0).await?;
        Ok(self.store.finish_extent(&id).await?)
    }

    /// Once it has been formatted again, other nodes allocate the same space under another id.
    async fn check_header(&self) -> Result<()> {
        let header = self.on_disk(|disk| Header::read(&disk.file)).await?;
        ensure!(header.is_some_and(|it| it.id == self.id), "it has been erased; restart this node");
        Ok(())
    }

    /// For a node that leaves.
    pub async fn release_all(&self) -> Result<()> {
        self.release(true, &self.writing.clone().lock_owned().await).await
    }

    /// With the guard, an unfinished extent is one whose writer has failed.
    async fn release(&self, is_leaving: bool, _writing: &OwnedMutexGuard<()>) -> Result<()> {
        let mut updated_at = self.changing.lock().await;
        *updated_at = Some(Instant::now());
        let extents = self.store.own_extents(&self.id).await?.into_iter();
        let (kept, mut unused): (Vec<_>, Vec<_>) =
            extents.partition(|it| it.is_written && it.is_needed && !is_leaving);
        let close = move |disk: &Disk| {
            disk.unmount_all_but(&Vec::from_iter(kept.iter().map(|it| it.file.as_str())))?;
            unused.retain(|extent| disk.close(extent).is_ok());
            Ok(unused)
        };
        for extent in self.on_disk(close).await? {
            self.store.release_extent(&extent.id).await?;
        }
        Ok(())
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Disk) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let disk = self.disk.clone();
        spawn_blocking(move || work(&disk)).await?
    }
}
