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
use sandboxd_snapshot::{Manifest, Shape, Template, WorkingSet};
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
            let loaded = LoadedTemplate::new(id, template, working_set.transpose()?);
            if loaded.id == BASE.name {
                this.trim_copies()?;
                this.promote(&loaded);
            }
            this.read_ahead(&loaded)?;
            Ok(Arc::new(loaded))
        };
        let loaded = spawn_blocking(read).await??;
        self.artifacts.local.loaded.add(loaded.clone());
        Ok(loaded)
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
