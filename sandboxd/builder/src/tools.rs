//! The parts of the daemon that a build uses.

use std::sync::Arc;

use sandboxd_admission::Admission;
use sandboxd_artifacts::Artifacts;
use sandboxd_common::BuildSettings;
use sandboxd_store::Store;
use sandboxd_templates::Templates;

use crate::cache::BuildCache;

#[derive(Debug)]
pub struct BuildTools {
    pub settings: BuildSettings,
    pub store: Store,
    pub admission: Arc<Admission>,
    pub artifacts: Arc<Artifacts>,
    pub templates: Arc<Templates>,
    pub cache: Arc<BuildCache>,
}
