//! The runtimes that a daemon uses.

use std::sync::Arc;

use anyhow::Result;

use sandboxd_runtime::{Choice, Host, Runtime, Selection};

use crate::config::Config;

#[derive(Clone, Debug)]
pub struct Runtimes {
    pub usual: Arc<dyn Runtime>,
    /// These only restore the snapshots that they have saved.
    pub earlier: Vec<Arc<dyn Runtime>>,
    /// For builds' steps, if they don't run on the usual one.
    pub for_builds: Option<Arc<dyn Runtime>>,
    pub erofs_utils: std::path::PathBuf,
}

impl Runtimes {
    /// The first time, this downloads what they need. It blocks the thread.
    pub fn open(config: &Config, host: &Host, selection: &Selection) -> Result<Self> {
        let (cache, debian) = (config.cache(), config.debian());
        let erofs_utils = guest_image::erofs_utils(&cache, &debian)?;
        let open =
            |it: &Selection| it.open(&cache, &debian, &config.container, config.base.disk_mib);
        // An operator who names a runtime gets no other.
        let earlier = match config.runtime {
            Choice::Auto => host.earlier_choices(selection, &cache),
            _ => Vec::new(),
        };
        let warn = |error: &_| tracing::warn!("QEMU's snapshots can't be restored: {error:#}");
        let builds_differ = config.builds.in_containers && config.runtime != Choice::Container;
        Ok(Self {
            erofs_utils,
            usual: open(selection)?,
            earlier: earlier.iter().flat_map(|it| open(it).inspect_err(warn)).collect(),
            for_builds: builds_differ.then(|| open(&Selection::Container)).transpose()?,
        })
    }
}
