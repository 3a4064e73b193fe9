//! The templates that are being served: `base`, and its variants in other sizes.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use guest_image::BASE;
use parking_lot::RwLock;
use sandboxd_snapshot::{Shape, Template, files};
use sandboxd_store::{TeamId, TemplateRecord};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_blocking;

use super::{Served, row_id};
use crate::standby::keep_stocked;
use crate::{Engine, Error};

const LEAST_MEMORY_MIB: u32 = 256;
const PROMOTE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Catalog {
    /// By the ids of their rows.
    served: RwLock<HashMap<String, Arc<Served>>>,
    building: Mutex<()>,
    /// A template was used, so it may deserve a faster tier.
    pub used: Notify,
}

impl Catalog {
    pub fn all(&self) -> Vec<Arc<Served>> {
        self.served.read().values().cloned().collect()
    }

    fn get(&self, variant: Option<Shape>) -> Option<Arc<Served>> {
        let served = self.served.read().get(&row_id(&BASE, variant)).cloned();
        served.inspect(|served| *served.asked_at.lock() = Instant::now())
    }
}

fn mapped_paths(template: &Template) -> Vec<PathBuf> {
    template.mapped_files().map(|name| template.folder.join(name)).collect()
}

impl Engine {
    /// Makes the stock template available. The first time, that takes minutes.
    pub async fn prepare(self: &Arc<Self>) -> Result<()> {
        let base = self.load(None).await?;
        let mut builds = self.store.builds_needed().await?;
        builds.extend(self.store.stock_templates().await?.into_iter().map(|row| row.build_id));
        self.library.keep_only(&builds)?;
        let templates = builds.iter().filter_map(|build| self.library.open(build).ok());
        self.pool.trim_copies(
            &templates.flat_map(|template| mapped_paths(&template)).collect::<Vec<_>>(),
        );
        self.promote(&base).await;
        self.read_ahead(&base)?;
        self.until_stopped(keep_stocked(self.clone(), base));
        if self.pool.has_tiers() {
            self.until_stopped(self.clone().keep_promoting());
        }
        Ok(())
    }

    /// `base`, in the size that was asked for. The first create of a size waits for it to be built.
    pub(crate) async fn stock(
        self: &Arc<Self>,
        team: &TeamId,
        cpus: Option<u32>,
        memory_mib: Option<u32>,
    ) -> Result<Arc<Served>, Error> {
        let base =
            self.catalog.get(None).ok_or_else(|| Error::Busy("the daemon is starting".into()))?;
        let (usual, limits) = (base.template.manifest.shape, &self.settings.limits);
        let shape = Shape {
            cpus: cpus.unwrap_or(usual.cpus),
            memory_mib: memory_mib.unwrap_or(usual.memory_mib),
            ..usual
        };
        if shape == usual {
            return Ok(base);
        }
        let (most_cpus, most_mib) =
            (limits.max_cpus.max(usual.cpus), limits.max_memory_mib.max(usual.memory_mib));
        if !(1..=most_cpus).contains(&shape.cpus) {
            return Err(Error::Invalid(format!(
                "cpuCount must be from 1 to {most_cpus} (limits.max_cpus)"
            )));
        }
        if !(LEAST_MEMORY_MIB..=most_mib).contains(&shape.memory_mib)
            || !shape.memory_mib.is_multiple_of(2)
        {
            return Err(Error::Invalid(format!(
                "memoryMB must be an even number from {LEAST_MEMORY_MIB} to {most_mib} (limits.max_memory_mib)"
            )));
        }
        if let Some(served) = self.catalog.get(Some(shape)) {
            return Ok(served);
        }
        // Nothing is built for a create that would be refused.
        drop(self.admission.reserve(team, shape.memory_mib)?);
        // In a task, so that a caller that gives up finds it built the next time.
        let engine = self.clone();
        let building = self.tasks.spawn(async move {
            tokio::select! {
                _ = engine.stopping() => Err(Error::stopping()),
                served = engine.variant(shape) => served,
            }
        });
        building.await.context("building a variant")?
    }

    async fn variant(self: &Arc<Self>, shape: Shape) -> Result<Arc<Served>, Error> {
        let _turn = self.catalog.building.lock().await;
        if let Some(served) = self.catalog.get(Some(shape)) {
            return Ok(served);
        }
        let (rows, most) = (self.store.stock_templates().await?, self.settings.limits.variants);
        if rows.len() > most && rows.iter().all(|row| row.id != row_id(&BASE, Some(shape))) {
            self.retire_one(&rows).await?;
        }
        let served = self.load(Some(shape)).await?;
        self.read_ahead(&served)?;
        let stocking = served
            .retired
            .clone()
            .run_until_cancelled_owned(keep_stocked(self.clone(), served.clone()));
        self.until_stopped(stocking.map(drop));
        Ok(served)
    }

    /// Removes the variant that was asked for longest ago, of those that nothing was started from.
    async fn retire_one(&self, rows: &[TemplateRecord]) -> Result<(), Error> {
        let needed = self.store.builds_needed().await?;
        let asked_at = |row: &&TemplateRecord| {
            self.catalog.served.read().get(&row.id).map(|served| *served.asked_at.lock())
        };
        let variants = rows.iter().filter(|row| row.id.contains('@'));
        let Some(row) =
            variants.clone().filter(|row| !needed.contains(&row.build_id)).min_by_key(asked_at)
        else {
            let built: Vec<_> =
                variants.filter_map(|row| Some(row.id.split_once('@')?.1)).collect();
            return Err(Error::Invalid(format!(
                "this server builds no more sizes (limits.variants); as cpuCount x memoryMB, it has the default and [{}]",
                built.join(", ")
            )));
        };
        self.store.forget_template(&row.id).await?;
        let served = self.catalog.served.write().remove(&row.id);
        if let Some(served) = served {
            served.retired.cancel();
            // A create that has it already may yet make a sandbox of it.
            while Arc::strong_count(&served) > 1 {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        if !self.store.builds_needed().await?.contains(&row.build_id) {
            tokio::fs::remove_dir_all(self.library.folder.join(&row.build_id))
                .await
                .context("removing a variant")?;
        }
        Ok(())
    }

    async fn load(&self, variant: Option<Shape>) -> Result<Arc<Served>> {
        let served = Arc::new(
            self.library.stock(&BASE, variant, &self.settings, &self.cloner, &self.store).await?,
        );
        self.catalog.served.write().insert(row_id(&BASE, variant), served.clone());
        Ok(served)
    }

    fn read_ahead(&self, served: &Served) -> Result<()> {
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

    async fn keep_promoting(self: Arc<Self>) {
        loop {
            self.catalog.used.notified().await;
            for served in self.catalog.all() {
                self.promote(&served).await;
            }
            tokio::time::sleep(PROMOTE_INTERVAL).await;
        }
    }

    async fn promote(self: &Arc<Self>, served: &Arc<Served>) {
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
