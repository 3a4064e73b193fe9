//! Gets the files that clones map into memory, and into the tier of the pool that they deserve.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sandboxd_snapshot::{Template, files};
use tokio::task::spawn_blocking;

use super::Served;
use crate::Engine;

const PROMOTE_INTERVAL: Duration = Duration::from_secs(10);

fn mapped_paths(template: &Template) -> Vec<PathBuf> {
    template.mapped_files().map(|name| template.folder.join(name)).collect()
}

impl Engine {
    /// Evicts the copies of files that no template has any more.
    pub(super) fn trim_copies(&self) -> Result<()> {
        let folders = std::fs::read_dir(&self.library.folder)?.flatten();
        let templates = folders.filter_map(|folder| Template::open(folder.path()).ok());
        self.pool.trim_copies(
            &templates.flat_map(|template| mapped_paths(&template)).collect::<Vec<_>>(),
        );
        Ok(())
    }

    pub(super) fn read_ahead(&self, served: &Served) -> Result<()> {
        let (Some(working_set), template) = (&served.working_set, &served.template) else {
            return Ok(());
        };
        for name in template.mapped_files() {
            let original = template.folder.join(name);
            let path = self.pool.copy_of(&original)?.map_or(original, |copy| copy.path.clone());
            working_set.read_ahead(name, &path).context("reading the working set")?;
        }
        Ok(())
    }

    pub(super) async fn keep_promoting(self: Arc<Self>) {
        loop {
            self.catalog.used.notified().await;
            for served in self.catalog.all() {
                self.promote(&served).await;
            }
            tokio::time::sleep(PROMOTE_INTERVAL).await;
        }
    }

    pub(super) async fn promote(self: &Arc<Self>, served: &Arc<Served>) {
        let (engine, template) = (self.clone(), served.clone());
        let promote = move || -> Result<bool> {
            let mut has_moved = false;
            for path in mapped_paths(&template.template) {
                has_moved |= engine.pool.promote(&path)?;
            }
            if let Some((set, memory)) = engine.separable_working_set(&template) {
                has_moved |= engine.pool.promote_part(&memory, set.pages_of(files::MEMORY))?;
            }
            Ok(has_moved)
        };
        match spawn_blocking(promote).await {
            // Those that wait still map the slower files.
            Ok(Ok(true)) => served.standbys.replace(),
            Ok(Err(error)) => tracing::warn!("{error:#}"),
            _ => {}
        }
    }
}
