//! The templates that are ready for sandboxes to start from.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use sandboxd_snapshot::{SharedPages, Template, WorkingSet};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Debug)]
pub struct LoadedTemplate {
    /// A stock template's name or a build's folder, with `@` and a size for a variant of it.
    pub id: String,
    pub template: Arc<Template>,
    /// None when prefetch is off.
    pub working_set: Option<Arc<WorkingSet>>,
    /// Those of its working set that its clones map from `base`.
    pub shared_pages: Option<Arc<SharedPages>>,
    pub last_used: Mutex<Instant>,
    /// Its files have been copied to a faster tier, which its standbys don't map.
    pub promoted: Notify,
    pub unloaded: CancellationToken,
}

impl LoadedTemplate {
    pub fn new(id: String, template: Arc<Template>, working_set: Option<WorkingSet>) -> Self {
        Self {
            id,
            template,
            working_set: working_set.map(Arc::new),
            shared_pages: None,
            last_used: Instant::now().into(),
            promoted: Notify::new(),
            unloaded: CancellationToken::new(),
        }
    }
}

#[derive(Debug, Default)]
pub struct LoadedTemplates {
    by_id: RwLock<HashMap<String, Arc<LoadedTemplate>>>,
    pub added: Notify,
}

impl LoadedTemplates {
    pub fn all(&self) -> Vec<Arc<LoadedTemplate>> {
        self.by_id.read().values().cloned().collect()
    }

    /// Unlike [`Self::get`], this doesn't count as a use.
    pub fn peek(&self, id: &str) -> Option<Arc<LoadedTemplate>> {
        self.by_id.read().get(id).cloned()
    }

    pub fn get(&self, id: &str) -> Option<Arc<LoadedTemplate>> {
        self.peek(id).inspect(|loaded| *loaded.last_used.lock() = Instant::now())
    }

    /// Those that are served from the template folder `build_id`.
    pub fn of_build(&self, build_id: &str) -> Vec<Arc<LoadedTemplate>> {
        let by_id = self.by_id.read();
        by_id.values().filter(|it| it.template.folder.ends_with(build_id)).cloned().collect()
    }

    pub fn add(&self, loaded: Arc<LoadedTemplate>) {
        self.by_id.write().insert(loaded.id.clone(), loaded);
        self.added.notify_one();
    }

    /// The next create that asks for it loads it anew.
    pub fn unload(&self, id: &str) {
        let loaded = self.by_id.write().remove(id);
        loaded.inspect(|loaded| loaded.unloaded.cancel());
    }

    pub fn unload_build(&self, build_id: &str) {
        self.of_build(build_id).iter().for_each(|loaded| self.unload(&loaded.id));
    }
}
