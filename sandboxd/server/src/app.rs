//! The parts of the daemon that handlers call.

use std::sync::Arc;

use sandboxd_admission::Admission;
use sandboxd_builder::{Builds, Images};
use sandboxd_cluster::Node;
use sandboxd_common::Metrics;
use sandboxd_driver::VmDriver;
use sandboxd_events::Recorder;
use sandboxd_sandbox::Registry;
use sandboxd_scheduler::Scheduler;
use sandboxd_store::Store;
use sandboxd_templates::Templates;
use sandboxd_volumes::Volumes;
use tokio_rustls::TlsAcceptor;

use crate::keys::Keys;
use crate::limits::Limiter;

pub struct App {
    pub store: Store,
    pub sandboxes: Arc<Registry>,
    pub scheduler: Arc<Scheduler>,
    pub admission: Arc<Admission>,
    pub templates: Arc<Templates>,
    pub builds: Arc<Builds>,
    pub images: Arc<Images>,
    pub volumes: Arc<Volumes>,
    pub driver: Arc<VmDriver>,
    pub events: Arc<Recorder>,
    pub metrics: Arc<Metrics>,
    pub limiter: Limiter,
    pub keys: Arc<Keys>,
    /// None outside a cluster.
    pub node: Option<Arc<Node>>,
    /// Sandboxes' ports are at `<port>-<id>.<domain>`.
    pub domain: String,
    /// For a create that says nothing of how long the sandbox is kept while paused.
    pub default_retention_seconds: Option<u32>,
    pub tls: TlsAcceptor,
    /// Whether clients other than those on loopback may use plain HTTP.
    pub allow_http: bool,
    /// Where the files of an export or an import lie.
    pub staging_folder: std::path::PathBuf,
    /// Signs upload URLs. Outside a cluster, each start of the daemon has a new one.
    pub signing_key: [u8; 32],
}

impl std::fmt::Debug for App {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("App").field("domain", &self.domain).finish_non_exhaustive()
    }
}
