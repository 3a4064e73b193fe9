//! Templates as sandboxes meet them: saved guests, each in a folder that never changes.

mod bake;
mod catalog;
mod library;
mod names;
mod placement;
mod variants;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use guest_image::{AGENT, Kernel, digest};
use parking_lot::Mutex;
use sandboxd_snapshot::{Agent, Defaults, Disk, Manifest, Recipe, Shape, Template, WorkingSet};
use tokio_util::sync::CancellationToken;

pub use self::bake::{BOOT_TIMEOUT, run_start_command};
pub use self::catalog::Catalog;
pub use self::library::Library;
use crate::Engine;
use crate::standby::Standbys;

/// A template that sandboxes are started from.
#[derive(Debug)]
pub struct Served {
    /// A stock template's name or a user's folder, with `@` and a size for a variant of it.
    pub id: String,
    pub build_id: String,
    pub template: Arc<Template>,
    /// None when prefetch is off.
    pub working_set: Option<Arc<WorkingSet>>,
    pub standbys: Standbys,
    pub asked_at: Mutex<Instant>,
    pub retired: CancellationToken,
}

impl Engine {
    /// For a template that is saved here and now.
    pub(crate) fn manifest(
        &self,
        shape: Shape,
        layers: usize,
        defaults: Defaults,
        recipe: Recipe,
    ) -> Manifest {
        Manifest {
            format: Manifest::FORMAT,
            shape,
            hypervisor: self.cloner.runtime.hypervisor().clone(),
            agent: Agent {
                protocol: guest_protocol::VERSION,
                envd_version: guest_protocol::ENVD_VERSION.into(),
            },
            memory: self.settings.start.restore,
            root: self.settings.start.root,
            layers: (0..layers).map(|height| format!("layer{height}.erofs")).collect(),
            disk: Disk { file: "disk.raw".into(), format: "raw".into() },
            defaults,
            recipe,
        }
    }

    /// The size of `base`, and of a build that asks for none.
    pub(crate) fn usual_shape(&self) -> Shape {
        let base = &self.settings.base;
        Shape {
            cpus: base.cpus.unwrap_or(if self.hypervisor().is_emulated() { 1 } else { 2 }),
            memory_mib: base.memory_mib,
            disk_mib: base.disk_mib,
        }
    }
}

/// It differs whenever anything that a snapshot freezes would. `files` names the layers' content.
pub fn fingerprint(files: &str, manifest: &Manifest) -> Result<String> {
    Ok(digest(&[
        AGENT,
        Kernel::cache_key().as_bytes(),
        files.as_bytes(),
        &serde_json::to_vec(manifest)?,
    ]))
}
