//! What makes nodes a cluster: their leases, their links to each other, and the passing of
//! templates and snapshots between them and the bucket. It knows nothing of running sandboxes.

mod bucket;
mod chunk;
mod describe;
mod exchange;
mod file_store;
mod membership;
mod pager;
mod peers;
mod placement;
#[cfg(test)]
mod release_fixtures;
mod settings;
mod source;
mod upkeep;
mod visit;

pub use bucket::{BucketDown, probe_bucket};
pub use exchange::ArtifactExchange;
pub use membership::{Expelled, Membership};
pub use pager::{Launcher, Pager, Traffic, run_pager};
pub use peers::{NotSent, Peers};
pub use placement::{Preferences, by_key, rank};
pub use settings::{Fetch, S3Settings, Settings};
pub use visit::{Missing, RemoteArtifact};

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sandboxd_snapshot::Hypervisor;
use sandboxd_store::{Candidate, Store, random_hex};

#[derive(Debug)]
pub struct Parts {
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
    pub members: Membership,
    pub peers: Peers,
    pub exchange: ArtifactExchange,
    pub pager: Arc<Pager>,
}

impl Cluster {
    /// It has a lease when this returns, which [`Membership::renew`] must keep up.
    pub async fn join(parts: Parts) -> Result<Self> {
        let Parts { settings, s3, store, cluster_id, folder_id, folder, slots, hypervisor, pager } =
            parts;
        let credentials = store.secret("peers", &peers::new_credentials()?).await?;
        let bucket = bucket::Bucket::new(&s3, &cluster_id)?;
        // An outage is no reason not to start, but a mistake in the settings is.
        bucket.check().await.context("trying the bucket (s3)")?;
        let shared =
            settings.shared_pool.as_ref().map(|it| it.join(format!("sandboxd-{cluster_id}")));
        let setup =
            pager::Setup { credentials: credentials.clone(), s3, cluster_id: cluster_id.clone() };
        let pager = Arc::new(Pager::new(
            folder.clone(),
            shared.as_ref().map(|it| it.join(pager::FILE_STORE)),
            &slots,
            pager,
            setup,
        ));
        let exchange = ArtifactExchange::open(
            store.clone(),
            &settings,
            bucket,
            &folder,
            shared,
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
            Membership::join(store, candidate, settings.lease(), freezer, pager.clone()).await?;
        Ok(Self { settings, members, peers: Peers::new(&credentials)?, exchange, pager })
    }
}
