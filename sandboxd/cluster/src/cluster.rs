//! Joins a cluster: takes a lease, and opens the links to the other nodes and to the bucket.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandboxd_snapshot::Hypervisor;
use sandboxd_store::{Candidate, Store, random_hex};

use crate::device::SharedDevice;
use crate::exchange::ArtifactExchange;
use crate::members::Members;
use crate::pager::{Launcher, Pager, PagerOptions};
use crate::peers::Peers;
use crate::settings::{S3Settings, Settings};
use crate::{bucket, pager, peers};

#[derive(Debug)]
pub struct JoinOptions {
    pub settings: Settings,
    pub s3: S3Settings,
    pub store: Store,
    pub cluster_id: String,
    pub folder_id: String,
    /// For the file store and the pager. It is on the file system of the templates and snapshots.
    pub folder: PathBuf,
    /// The folder of the slots that a lapsed lease freezes.
    pub slots: PathBuf,
    pub hypervisor: Hypervisor,
    pub pager: Launcher,
}

#[derive(Debug)]
pub struct Cluster {
    pub settings: Settings,
    pub members: Arc<Members>,
    pub peers: Peers,
    pub exchange: ArtifactExchange,
    pub pager: Arc<Pager>,
}

impl Cluster {
    /// It has a lease when this returns, which [`Members::renew`] must keep up.
    pub async fn join(options: JoinOptions) -> Result<Self> {
        let JoinOptions {
            settings,
            s3,
            store,
            cluster_id,
            folder_id,
            folder,
            slots,
            hypervisor,
            pager,
        } = options;
        let credentials = store.shared_secret("peers", &peers::new_credentials()?).await?;
        let key = store.bucket_key()?;
        let bucket = bucket::Bucket::new(&s3, &cluster_id, &key)?;
        // An outage is no reason not to start, but a mistake in the settings is.
        bucket.check().await.context("trying the bucket (s3)")?;
        let shared =
            settings.shared_pool.as_ref().map(|it| it.join(format!("sandboxd-{cluster_id}")));
        let setup = pager::Setup {
            credentials: credentials.clone(),
            s3,
            cluster_id: cluster_id.clone(),
            key,
        };
        let mounts = folder.join(pager::DEVICE_MOUNTS);
        let open = |path| SharedDevice::open(path, mounts, &cluster_id, store.clone());
        let device = settings.shared_device.as_deref().map(open).transpose()?.flatten();
        let options = PagerOptions {
            folder: folder.clone(),
            slots: slots.clone(),
            shared_pool: shared.as_ref().map(|it| it.join(pager::FILE_STORE)),
            has_shared_device: device.is_some(),
            rdma_device: settings.rdma_device.clone(),
        };
        let pager = Arc::new(Pager::new(options, pager, setup));
        let exchange = ArtifactExchange::open(
            store.clone(),
            &settings,
            bucket,
            &folder,
            shared,
            device,
            pager.clone(),
        )?;
        let candidate = Candidate {
            folder_id,
            session: random_hex::<16>(),
            address: settings.advertised()?,
            machine: serde_json::to_value(hypervisor)?,
        };
        let freezer = sandboxd_jail::Freezer::open(&slots)?;
        let members =
            Members::join(store, candidate, settings.lease(), freezer, pager.clone()).await?.into();
        Ok(Self { settings, members, peers: Peers::new(&credentials)?, exchange, pager })
    }
}
