//! The template of browsers' VMs, in which Chromium is running already. No user can name it.

use std::sync::Arc;

use browser_pool::vm::TemplateFiles;
use browser_pool::{Chromium, Settings};
use guest_image::BASE;
use sandboxd_snapshot::{Defaults, Recipe, Shape};
use tokio::task::spawn_blocking;

use crate::Templates;
use crate::load::Loaded;

pub const ID: &str = "#browser";
/// A browser keeps its files in memory.
const DISK_MIB: u32 = 64;

impl Templates {
    /// The first call for a version of Chromium waits for a boot.
    pub async fn for_browsers(self: &Arc<Self>, chromium: &Chromium, settings: Settings) -> Loaded {
        let mut loaded_from = self.browser_files.lock().await;
        let chromium = chromium.try_clone().map_err(anyhow::Error::from)?;
        let files = spawn_blocking(move || TemplateFiles::new(chromium, &settings)).await??;
        if *loaded_from != files.id {
            self.artifacts.local.loaded.unload(ID);
            loaded_from.clone_from(&files.id);
        }
        let this = self.clone();
        let open = async move {
            let mut layers = this.stock(&BASE).await?.template.layer_paths();
            let recipe = Recipe {
                start: Some(files.start_command.clone()),
                ready: Some(files.ready_command.clone()),
                ..Recipe::default()
            };
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let cpus = settings.cpus.min(cores.try_into().unwrap_or(u32::MAX));
            let shape = Shape { cpus, memory_mib: settings.memory_mib, disk_mib: DISK_MIB };
            let defaults = Defaults { user: "root".into(), workdir: None, env: Default::default() };
            let manifest = this.launcher.manifest(shape, layers.len() + 2, defaults, recipe);
            let (id, cache) =
                (format!("{} {}", BASE.cache_key(), files.id), this.settings.cache.clone());
            let layers = async {
                layers.extend(spawn_blocking(move || files.layers(&cache)).await??);
                Ok(layers)
            };
            this.open_or_capture(None, ID, &id, manifest, layers).await
        };
        self.load(ID, open).await
    }
}
