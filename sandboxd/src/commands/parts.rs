//! What an engine is made from, for `serve` and for the one that `doctor` tries.

use std::sync::Arc;

use anyhow::Result;
use sandboxd_engine::Parts;
use sandboxd_net::egress::Egress;
use sandboxd_runtime::{Choice, Host, Runtime, Selection};
use sandboxd_store::Store;

use super::{LogFormat, helper};
use crate::config::{BROWSER_UIDS, Config};
use crate::data_dir::DataDir;

#[derive(Clone, Debug)]
pub struct Runtimes {
    pub usual: Arc<dyn Runtime>,
    earlier: Vec<Arc<dyn Runtime>>,
    for_builds: Option<Arc<dyn Runtime>>,
}

impl Runtimes {
    /// The first time, this downloads what they need. It blocks.
    pub fn open(config: &Config, host: &Host, selection: &Selection) -> Result<Self> {
        let (cache, debian) = (config.cache(), config.debian());
        guest_image::replace_old_erofs_utils(&cache, &debian)?;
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
            usual: open(selection)?,
            earlier: earlier.iter().flat_map(|it| open(it).inspect_err(warn)).collect(),
            for_builds: builds_differ.then(|| open(&Selection::Container)).transpose()?,
        })
    }

    /// Outside a cluster.
    pub(super) fn into_parts(
        self,
        config: &Config,
        data: &DataDir,
        store: Store,
        log_format: LogFormat,
    ) -> Parts {
        Parts {
            settings: config.engine(),
            cluster: None,
            store,
            runtime: self.usual,
            earlier_runtimes: self.earlier,
            build_runtime: self.for_builds.map(|runtime| (runtime, data.build_slots())),
            egress: Egress::new(
                helper::Egress::command(config.first_uid, log_format),
                config.egress.clone(),
            ),
            cache: config.cache(),
            debian: config.debian(),
            templates: data.templates(),
            builds: data.builds(),
            slots: data.slots(),
            snapshots: data.snapshots(),
            pool: data.pool(),
            ballast: data.path("ballast"),
            refusals: None,
            first_uid: config.first_uid + 1,
            first_browser_uid: config.first_uid + BROWSER_UIDS,
            browser_command: helper::Browser::launcher(log_format),
        }
    }
}
