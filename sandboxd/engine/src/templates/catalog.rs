//! The templates that are being served. Each is opened, or built, when it is first asked for.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use guest_image::{BASE, Stock};
use parking_lot::{Mutex, RwLock};
use sandboxd_snapshot::{Defaults, Manifest, Recipe, Shape, Template, WorkingSet};
use sandboxd_store::TemplateRecord;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::variants::root_of;
use super::{Served, fingerprint};
use crate::cluster::Need;
use crate::error::catch_panic;
use crate::standby::keep_stocked;
use crate::{Engine, Error};

type Loaded = Result<Arc<Served>, Error>;

#[derive(Debug, Default)]
pub struct Catalog {
    served: RwLock<HashMap<String, Arc<Served>>>,
    loading: Mutex<HashMap<String, Shared<BoxFuture<'static, Loaded>>>>,
    /// The library has one list of the condemned, so two collections may not overlap. Nor may
    /// one overlap with the arrival of another node's template or snapshot.
    pub collecting: tokio::sync::Mutex<()>,
    /// A template was used, so it may deserve a faster tier.
    pub used: Notify,
}

impl Catalog {
    pub fn all(&self) -> Vec<Arc<Served>> {
        self.served.read().values().cloned().collect()
    }

    pub(super) fn peek(&self, id: &str) -> Option<Arc<Served>> {
        self.served.read().get(id).cloned()
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Served>> {
        self.peek(id).inspect(|served| *served.asked_at.lock() = Instant::now())
    }

    pub fn retire(&self, id: &str) {
        let served = self.served.write().remove(id);
        served.inspect(|served| served.retired.cancel());
    }
}

impl Engine {
    /// Makes `base` available. The first time, that takes minutes.
    pub async fn prepare(self: &Arc<Self>) -> Result<()> {
        if self.node.is_some() {
            self.hold_all().await?;
        }
        self.until_stopped(self.clone().keep_collecting());
        self.stock(&BASE).await?;
        self.collect_templates().await?;
        if self.pool.has_tiers() {
            self.until_stopped(self.clone().keep_promoting());
        }
        Ok(())
    }

    /// However many ask, `load` runs once, and to its end even if they all give up.
    pub(super) async fn serve(
        self: &Arc<Self>,
        id: &str,
        load: impl Future<Output = Result<Arc<Template>, Error>> + Send + 'static,
    ) -> Loaded {
        let loaded = {
            let mut loading = self.catalog.loading.lock();
            if let Some(served) = self.catalog.get(id) {
                return Ok(served);
            }
            let start = |id: &String| {
                let (engine, id) = (self.clone(), id.clone());
                let task = self.tasks.spawn(async move {
                    let serve = async { Ok(engine.begin_serving(&id, load.await?).await?) };
                    let loaded = tokio::select! {
                        _ = engine.stopping() => Err(Error::stopping()),
                        served = catch_panic(serve) => served.map_err(Error::from).flatten(),
                    };
                    engine.catalog.loading.lock().remove(&id);
                    loaded
                });
                task.map(|joined| joined.context("loading a template")?).boxed().shared()
            };
            loading.entry(id.into()).or_insert_with_key(start).clone()
        };
        loaded.await
    }

    async fn begin_serving(
        self: &Arc<Self>,
        id: &str,
        template: Arc<Template>,
    ) -> Result<Arc<Served>> {
        let working_set =
            self.settings.start.prefetch.then(|| WorkingSet::load(&template)).transpose()?;
        let served = Arc::new(Served {
            id: id.into(),
            build_id: template.id(),
            template,
            working_set: working_set.map(Arc::new),
            standbys: Default::default(),
            asked_at: Instant::now().into(),
            retired: Default::default(),
        });
        if id == BASE.name {
            self.trim_copies()?;
            self.promote(&served).await;
        }
        let (engine, ahead) = (self.clone(), served.clone());
        spawn_blocking(move || engine.read_ahead(&ahead)).await??;
        self.catalog.served.write().insert(id.into(), served.clone());
        let stocking = served
            .retired
            .clone()
            .run_until_cancelled_owned(keep_stocked(self.clone(), served.clone()));
        self.until_stopped(stocking.map(drop));
        Ok(served)
    }

    pub(crate) fn stock(self: &Arc<Self>, stock: &'static Stock) -> BoxFuture<'_, Loaded> {
        let engine = self.clone();
        let load = async move {
            let parent = match stock.parent {
                Some(parent) => engine.stock(parent).await?.template.layer_paths(),
                None => Vec::new(),
            };
            let (library, manifest) =
                (&engine.library, engine.stock_manifest(stock, parent.len() + 1));
            let (cache, debian) = (library.cache.clone(), library.debian.clone());
            let layers = async {
                if stock.parent.is_none() {
                    // Whatever has outdated `base` has outdated all that has a row.
                    engine.store.forget_captured_templates(false).await?;
                }
                Ok([parent, vec![spawn_blocking(move || stock.image(&cache, &debian)).await??]]
                    .concat())
            };
            Ok(engine.current(stock.name, &stock.cache_key(), manifest, layers).await?)
        };
        self.serve(stock.name, load).boxed()
    }

    pub fn stock_shape(&self, stock: &Stock) -> Shape {
        let usual = self.usual_shape();
        Shape { memory_mib: usual.memory_mib.max(stock.least_memory_mib), ..usual }
    }

    fn stock_manifest(&self, stock: &Stock, layers: usize) -> Manifest {
        let env = stock.env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let recipe = Recipe {
            user: stock.start.map(|_| "root".into()),
            workdir: None,
            start: stock.start.map(Into::into),
            ready: Some(stock.ready.into()),
            warm_up: stock.warm_up.map(Into::into),
        };
        self.manifest(
            self.stock_shape(stock),
            layers,
            Defaults { user: stock.user.into(), workdir: None, env },
            recipe,
        )
    }

    /// What the row `id` names, unless that was made of anything else. Then it is taken from
    /// another node, or built anew.
    pub(super) async fn current(
        self: &Arc<Self>,
        id: &str,
        files: &str,
        manifest: Manifest,
        layers: impl Future<Output = Result<Vec<PathBuf>>>,
    ) -> Result<Arc<Template>> {
        let fingerprint = fingerprint(files, &manifest)?;
        let (own, elsewhere) = (
            self.store.template(id).await?,
            self.store.captured_elsewhere(id, &fingerprint).await?,
        );
        if own.as_ref().is_some_and(|row| row.fingerprint != fingerprint) {
            tracing::info!("the {id} template was built with other settings or software")
        }
        let own = own.filter(|row| row.fingerprint == fingerprint).map(|row| row.build_id);
        let record = async |template: Arc<Template>| {
            let (id, fingerprint) = (id.into(), fingerprint.clone());
            self.store
                .put_captured_template(&TemplateRecord { id, build_id: template.id(), fingerprint })
                .await?;
            self.note_named();
            anyhow::Ok(template)
        };
        // Nearly all else is built on `base`.
        let need = if id == BASE.name { Need::Whole } else { Need::Readable };
        for build_id in own.iter().chain(&elsewhere) {
            match self.open_template(build_id, need).await {
                Ok(template) if own.as_ref() == Some(build_id) => return Ok(template),
                Ok(template) => return record(template).await,
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
        let build = async {
            let (layers, started, Shape { cpus, memory_mib, .. }) =
                (layers.await?, Instant::now(), manifest.shape);
            tracing::info!(
                cpus,
                memory_mib,
                "booting the {id} template (once; sandboxes are restored from it)"
            );
            let template =
                Box::pin(self.bake(manifest, layers, &|line| tracing::debug!("{id}: {line}")))
                    .await?;
            let template = record(template).await?;
            tracing::info!("the {id} template is ready after {:.1?}", started.elapsed());
            anyhow::Ok(template)
        };
        build.await.with_context(|| format!("building the {id} template"))
    }

    /// Stops serving what has lost its last tag, and removes the folders that nothing needs.
    pub(crate) async fn collect_templates(self: &Arc<Self>) -> Result<()> {
        let _alone = self.catalog.collecting.lock().await;
        let (served, mut marked) = (self.catalog.all(), self.library.mark_unused()?);
        if marked.is_empty() && served.len() <= 1 {
            return Ok(());
        }
        let (rows, mut kept) =
            (self.store.captured_templates().await?, self.store.tagged_folders().await?);
        let is_orphan =
            |id: &str| Stock::named(root_of(id)).is_none() && !kept.contains(root_of(id));
        served
            .iter()
            .filter(|served| is_orphan(&served.id))
            .for_each(|served| self.catalog.retire(&served.id));
        for row in rows.iter().filter(|row| is_orphan(&row.id)) {
            self.store.forget_template(&row.id).await?;
        }
        kept.extend(
            rows.into_iter().map(|row| row.build_id).chain(self.store.builds_needed().await?),
        );
        kept.extend(self.kept_for_cluster().await?);
        marked.retain(|id| !kept.contains(id));
        if marked.is_empty() {
            return Ok(());
        }
        let engine = self.clone();
        spawn_blocking(move || {
            marked
                .iter()
                .try_for_each(|id| engine.library.remove(id))
                .and_then(|()| engine.trim_copies())?;
            engine.cloners().for_each(|cloner| cloner.runtime.release_removed());
            Ok(())
        })
        .await?
    }
}
