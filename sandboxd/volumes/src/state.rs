//! What the other modules share, and its start and its end.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use sandboxd_admission::Admission;
use sandboxd_common::{Error, KeyedLocks, Result, Tasks};
use sandboxd_converter::Converter;
use sandboxd_store::Store;

use crate::folders::Folders;
use crate::servers::{Launcher, Running, Servers};
use crate::settings::Settings;

#[derive(Debug)]
pub struct Parts {
    pub settings: Settings,
    pub store: Store,
    pub admission: Arc<Admission>,
    pub tasks: Tasks,
    pub launcher: Launcher,
    pub converter: Arc<Converter>,
    pub is_in_cluster: bool,
    /// Where a single node keeps volumes, unless the settings name a folder.
    pub default_folder: PathBuf,
    /// For servers' sockets. It lies in the data folder.
    pub servers_folder: PathBuf,
    pub slots: PathBuf,
    /// The owner of new volumes' files on the host.
    pub uid: u32,
}

#[derive(Debug)]
pub struct Volumes {
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) admission: Arc<Admission>,
    pub(crate) tasks: Tasks,
    pub(crate) servers: Arc<Servers>,
    /// Held while a volume is frozen or deleted.
    pub(crate) turns: KeyedLocks<String>,
    pub(crate) converter: Arc<Converter>,
    pub(crate) is_on_data_disk: bool,
}

impl Volumes {
    pub async fn open(parts: Parts) -> Result<Arc<Self>> {
        let Parts { settings, store, admission, tasks, launcher, is_in_cluster, .. } = parts;
        let default_folder = Some(parts.default_folder).filter(|_| !is_in_cluster);
        for own in [Some(&parts.servers_folder), default_folder.as_ref()].into_iter().flatten() {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(own);
            created.with_context(|| format!("creating {}", own.display()))?;
        }
        // The operator's folder is not created: its file system may just not be mounted yet.
        let folders = settings.folder.clone().or(default_folder).map(Folders);
        let device = |path: &PathBuf| {
            let found = path.metadata().with_context(|| format!("opening {}", path.display()));
            found.map(|it| it.dev())
        };
        let own_device = folders.as_ref().map(|it| device(&it.0).context("volumes.folder"));
        let is_on_data_disk = own_device.transpose()? == Some(device(&parts.servers_folder)?);
        let servers = Arc::new(Servers {
            launcher,
            store: store.clone(),
            admission: admission.clone(),
            folders,
            is_in_cluster,
            folder: parts.servers_folder,
            slots: parts.slots,
            uid: parts.uid,
            running: Running::default(),
        });
        let (turns, converter) = (KeyedLocks::default(), parts.converter);
        let this =
            Self { settings, store, admission, tasks, servers, turns, converter, is_on_data_disk };
        this.count_bytes().await?;
        let offered = this.settings.host_folders.values();
        this.servers.adopt(offered).await.context("finding volumes' servers")?;
        Ok(this.into())
    }

    /// Call it once the sandboxes have been stopped, or left to run on.
    pub async fn close(&self) {
        self.servers.close().await;
    }

    pub(crate) fn folders(&self) -> Result<Folders> {
        self.servers.folders.clone().ok_or_else(|| {
            Error::Unsupported(
                "a cluster has volumes only if its nodes share a file system for them \
                 (volumes.folder)"
                    .into(),
            )
        })
    }

    pub(crate) async fn count_bytes(&self) -> Result<()> {
        let stored = self.store.stored_in_volumes().await?;
        self.admission.set_volume_bytes(stored, self.is_on_data_disk);
        Ok(())
    }
}
