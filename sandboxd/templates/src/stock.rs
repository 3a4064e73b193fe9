//! The stock templates, such as `base`, which every team can use.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use guest_image::Stock;
use sandboxd_snapshot::{Defaults, Manifest, Recipe, Shape};
use tokio::task::spawn_blocking;

use crate::Templates;
use crate::load::Loaded;

impl Templates {
    pub(crate) fn stock(self: &Arc<Self>, stock: &'static Stock) -> BoxFuture<'_, Loaded> {
        let this = self.clone();
        let open = async move {
            if stock.needs_vm {
                this.launcher.require_vms(&format!("the template '{}'", stock.name))?;
            }
            let mut layers = match stock.parent {
                Some(parent) => this.stock(parent).await?.template.layer_paths(),
                None => Vec::new(),
            };
            let manifest = this.stock_manifest(stock, layers.len() + 1);
            let (cache, debian) = (this.settings.cache.clone(), this.settings.debian.clone());
            let layers = async {
                if stock.parent.is_none() {
                    // Whatever has made `base` outdated has done so to every captured template.
                    this.store.forget_captured_templates(false).await?;
                }
                layers.push(spawn_blocking(move || stock.image(&cache, &debian)).await??);
                Ok(layers)
            };
            this.open_or_capture(None, stock.name, &stock.cache_key(), manifest, layers).await
        };
        self.load(stock.name, open).boxed()
    }

    pub fn stock_shape(&self, stock: &Stock) -> Shape {
        let usual = self.default_shape();
        Shape { memory_mib: usual.memory_mib.max(stock.least_memory_mib), ..usual }
    }

    fn stock_manifest(&self, stock: &Stock, layers: usize) -> Manifest {
        let env = stock.env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let recipe = Recipe {
            user: stock.start.map(|_| "root".into()),
            start: stock.start.map(Into::into),
            ready: Some(stock.ready.into()),
            warm_up: stock.warm_up.map(Into::into),
            ..Recipe::default()
        };
        let defaults = Defaults { user: stock.user.into(), workdir: None, env };
        self.launcher.manifest(self.stock_shape(stock), layers, defaults, recipe)
    }
}
