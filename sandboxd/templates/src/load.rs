//! Loads a template when it is first asked for, and captures it if no node has an up-to-date one.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use guest_image::BASE;
use parking_lot::Mutex;
use sandboxd_artifacts::{LoadedTemplate, Need};
use sandboxd_common::{Error, Result, catch_panic};
use sandboxd_snapshot::{Manifest, Shape, SharedPages, Template, WorkingSet, files};
use sandboxd_store::{TeamId, TemplateRecord};
use tokio::task::spawn_blocking;

use crate::Templates;
use crate::capture::fingerprint;

pub type Loaded = Result<Arc<LoadedTemplate>>;
/// The loads that are under way, by the templates' ids.
pub type Loading = Mutex<HashMap<String, Shared<BoxFuture<'static, Loaded>>>>;

impl Templates {
    /// Returns the template `id`, and calls on `open` if it is not loaded. However many callers
    /// ask, one `open` runs, and it runs to its end even if they all give up.
    pub(crate) async fn load(
        self: &Arc<Self>,
        id: &str,
        open: impl Future<Output = Result<Arc<Template>>> + Send + 'static,
    ) -> Loaded {
        let loaded = {
            let mut loading = self.loading.lock();
            if let Some(loaded) = self.artifacts.local.loaded.get(id) {
                return Ok(loaded);
            }
            let start = |id: &String| {
                let (this, id) = (self.clone(), id.clone());
                let task = self.tasks.spawn(async move {
                    let load = async { this.finish_loading(&id, open.await?).await };
                    let loaded = tokio::select! {
                        _ = this.tasks.stopping() => Err(Error::stopping()),
                        loaded = catch_panic(load) => loaded.map_err(Error::from).flatten(),
                    };
                    this.loading.lock().remove(&id);
                    loaded
                });
                task.map(|joined| joined.context("loading a template")?).boxed().shared()
            };
            loading.entry(id.into()).or_insert_with_key(start).clone()
        };
        loaded.await
    }

    async fn finish_loading(self: &Arc<Self>, id: &str, template: Arc<Template>) -> Loaded {
        let (this, id) = (self.clone(), id.to_owned());
        let read = move || -> Loaded {
            let working_set = this.settings.prefetch.then(|| WorkingSet::load(&template));
            let mut loaded = LoadedTemplate::new(id, template, working_set.transpose()?);
            if loaded.id == BASE.name {
                this.trim_copies()?;
                this.promote(&loaded);
            }
            this.read_ahead(&loaded)?;
            loaded.shared_pages = this.pages_of_base_in(&loaded).map(Arc::new);
            Ok(Arc::new(loaded))
        };
        let loaded = spawn_blocking(read).await??;
        self.artifacts.local.loaded.add(loaded.clone());
        Ok(loaded)
    }

    /// Finds what the template's clones can share with those of `base`. It finds nothing where the
    /// operator has given memory files a place of their own, or where a start would have to wait for
    /// another node. This blocks the thread.
    fn pages_of_base_in(&self, loaded: &LoadedTemplate) -> Option<SharedPages> {
        let (local, runtime) = (&self.artifacts.local, &self.launcher.runtime);
        let (base, set) = (local.loaded.peek(BASE.name)?, loaded.working_set.as_ref()?);
        let has_local_memory = |template: &Template| {
            template.folder.starts_with(&local.templates.folder)
                && template.mapped_files().any(|name| name == files::MEMORY)
        };
        let can_share = runtime.maps_extents()
            && !runtime.prefaults()
            && !local.tiers.has_tiers()
            && self
                .artifacts
                .replication
                .shared_copy(&base.template.folder.join(files::MEMORY))
                .is_none()
            && [&loaded.template, &base.template].into_iter().all(|it| has_local_memory(it));
        let found =
            can_share.then(|| SharedPages::find(&loaded.template, set, base.template.clone()))?;
        found.inspect_err(|error| tracing::warn!("comparing {} with base: {error}", loaded.id)).ok()
    }

    /// Opens the template that the row `id` names, if it was captured from the same `files` and
    /// `manifest`. Otherwise it takes another node's, or captures one and writes the row.
    pub(crate) async fn open_or_capture(
        &self,
        team: Option<&TeamId>,
        id: &str,
        files: &str,
        manifest: Manifest,
        layers: impl Future<Output = Result<Vec<PathBuf>>>,
    ) -> Result<Arc<Template>> {
        let fingerprint = fingerprint(files, &manifest);
        let own = self.store.template(id).await?;
        let elsewhere = self.store.captured_elsewhere(id, &fingerprint).await?;
        if own.as_ref().is_some_and(|row| row.fingerprint != fingerprint) {
            tracing::info!("the {id} template was built with other settings or software")
        }
        let own = own.filter(|row| row.fingerprint == fingerprint).map(|row| row.build_id);
        let record = async |template: Arc<Template>| -> Result<_> {
            let (id, fingerprint) = (id.into(), fingerprint.clone());
            let row = TemplateRecord { id, build_id: template.id(), fingerprint };
            self.store.put_captured_template(&row).await?;
            self.artifacts.references_changed();
            Ok(template)
        };
        // Nearly all other templates link to the layer of `base`.
        let need = if id == BASE.name { Need::Whole } else { Need::Readable };
        for build_id in own.iter().chain(&elsewhere) {
            match self.artifacts.replication.open_template(build_id, need).await {
                Ok(template) if own.as_ref() == Some(build_id) => return Ok(template),
                Ok(template) => return record(template).await,
                Err(error) => tracing::warn!("{error}"),
            }
        }
        let capture = async {
            let (layers, started) = (layers.await?, Instant::now());
            let Shape { cpus, memory_mib, .. } = manifest.shape;
            tracing::info!(
                cpus,
                memory_mib,
                "booting the {id} template (once; sandboxes are restored from it)"
            );
            let last_line = Mutex::new(None);
            let log = |line: &str| {
                tracing::debug!("{id}: {line}");
                *last_line.lock() = Some(line.to_owned());
            };
            let captured = Box::pin(self.capture(team, manifest, layers, &log)).await;
            let captured = captured.map_err(|error| match last_line.lock().take() {
                Some(line) => anyhow!("{error:#}; the start command last wrote: {line}"),
                None => error,
            });
            let template = record(captured?).await?;
            tracing::info!("the {id} template is ready after {:.1?}", started.elapsed());
            anyhow::Ok(template)
        };
        Ok(capture.await.with_context(|| format!("building the {id} template"))?)
    }
}
