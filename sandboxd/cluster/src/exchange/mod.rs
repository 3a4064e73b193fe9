//! Passes artifacts between nodes and the bucket. It lists the files of this node's own, so that
//! others can fetch them, and gets other nodes' through the pager.
//!
//! ```text
//!  made here --> registered --> described --> uploaded to the bucket: durable
//!                                   |                    |
//!  on another node:                 '--> open remotely <-'  --- fetched ---> whole
//! ```

mod describe;
mod fetch;
mod serve;
mod upkeep;

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use sandboxd_common::seconds;
use sandboxd_store::Store;

pub use self::fetch::{Missing, RemoteArtifact};
use crate::bucket::Bucket;
use crate::device::SharedDevice;
use crate::file_store::FileStore;
use crate::pager::Pager;
use crate::pager::{FILE_STORE, MOUNT};
use crate::rdma::Exports;
use crate::settings::Settings;

/// The ids of the files in the file store, by inode. It is a hint.
pub(crate) type Known = Mutex<HashMap<u64, String>>;

#[derive(Debug)]
pub struct ArtifactExchange {
    pub(crate) store: Store,
    pub(crate) bucket: Bucket,
    pub(crate) file_store: FileStore,
    pub(crate) shared: Option<FileStore>,
    pub(crate) device: Option<SharedDevice>,
    pub(crate) rdma: Option<Arc<Exports>>,
    pub(crate) keep_deleted: Duration,
    pub uploaded_bytes: AtomicU64,
    /// The bucket may have objects that no row names, which only a sweep finds.
    needs_sweep: AtomicBool,
    swept_at: Mutex<Option<Instant>>,
    /// The files that this node may no longer need, and when it last looked at all that it has.
    released_files: Mutex<HashSet<String>>,
    trimmed_at: Mutex<Option<Instant>>,
    /// Where garbage collection goes on.
    cursor: tokio::sync::Mutex<String>,
    /// Held for reading from when a file enters the file store until its row is written, so that no
    /// trim removes it meanwhile.
    pub(crate) arrivals: tokio::sync::RwLock<()>,
    pub(crate) known: Arc<Known>,
    pub(crate) mount: PathBuf,
    pub(crate) pager: Arc<Pager>,
}

impl ArtifactExchange {
    pub(crate) fn open(
        store: Store,
        settings: &Settings,
        bucket: Bucket,
        folder: &Path,
        shared: Option<PathBuf>,
        device: Option<SharedDevice>,
        pager: Arc<Pager>,
    ) -> Result<Self> {
        let file_store = FileStore(folder.join(FILE_STORE));
        fs::create_dir_all(&file_store.0)
            .with_context(|| format!("creating {}", file_store.0.display()))?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        // The outer one keeps other users out. The pager is handed the inner one.
        let shared = shared.map(|outer| {
            let create = || {
                fs::create_dir_all(outer.join(FILE_STORE))?;
                let found = outer.symlink_metadata()?;
                ensure!(found.is_dir() && found.uid() == 0, "it is a link, or another user's");
                Ok(fs::set_permissions(&outer, Permissions::from_mode(0o700))?)
            };
            create()
                .with_context(|| format!("creating {} (cluster.shared_pool)", outer.display()))?;
            anyhow::Ok(FileStore(outer.join(FILE_STORE)))
        });
        let whole = file_store.list()?.into_iter().filter(|(id, path)| path.ends_with(id));
        let known =
            whole.filter_map(|(id, path)| Some((path.metadata().ok()?.ino(), id))).collect();
        // A node whose card has failed is still of use.
        let rdma = settings.rdma_device.as_ref().and_then(|name| {
            let exports = Exports::open(name, u64::from(settings.rdma_mib) << 20);
            exports
                .inspect_err(|it| {
                    tracing::error!("TCP takes the place of cluster.rdma_device: {it:#}")
                })
                .ok()
        });
        Ok(Self {
            device,
            rdma,
            swept_at: None.into(),
            released_files: Mutex::default(),
            trimmed_at: None.into(),
            cursor: Default::default(),
            store,
            bucket,
            file_store,
            shared: shared.transpose()?,
            keep_deleted: seconds(settings.keep_deleted_seconds),
            uploaded_bytes: 0.into(),
            needs_sweep: Default::default(),
            arrivals: Default::default(),
            known: Arc::new(Mutex::new(known)),
            mount: folder.join(MOUNT),
            pager,
        })
    }
}
