//! Finds a stock template's current build, or makes one.

mod build;
mod catalog;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use guest_image::{AGENT, Cache, Debian, Kernel, Stock, digest};
use parking_lot::Mutex;
use sandboxd_snapshot::{Agent, Defaults, Disk, Manifest, Shape, Template, WorkingSet};
use sandboxd_store::{Store, TemplateRecord};
use tokio_util::sync::CancellationToken;

pub use self::catalog::Catalog;
use crate::Settings;
use crate::machine::Cloner;
use crate::standby::Standbys;

/// A template that sandboxes are started from.
#[derive(Debug)]
pub struct Served {
    pub id: String,
    pub build_id: String,
    pub template: Arc<Template>,
    /// None when prefetch is off.
    pub working_set: Option<Arc<WorkingSet>>,
    pub standbys: Standbys,
    pub asked_at: Mutex<Instant>,
    /// A variant makes way for another.
    pub retired: CancellationToken,
}

#[derive(Debug)]
pub struct Library {
    /// Holds a folder for each build, named by its id.
    pub folder: PathBuf,
    pub cache: Cache,
    pub debian: Debian,
}

impl Library {
    /// The template is built again whenever anything that its snapshot has frozen would differ.
    pub async fn stock(
        &self,
        stock: &'static Stock,
        variant: Option<Shape>,
        settings: &Settings,
        cloner: &Cloner,
        store: &Store,
    ) -> Result<Served> {
        let (id, manifest) = (row_id(stock, variant), manifest(stock, variant, settings, cloner));
        let fingerprint = digest(&[
            AGENT,
            Kernel::cache_key().as_bytes(),
            stock.cache_key().as_bytes(),
            stock.warm_up.as_bytes(),
            &serde_json::to_vec(&manifest)?,
        ]);
        if let Some(record) = store.template(&id).await? {
            if record.fingerprint != fingerprint {
                tracing::info!(
                    "the {} template was built with other settings or software",
                    stock.name
                );
            } else {
                match self.serve(stock, record, settings) {
                    Ok(served) => return Ok(served),
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }

        let record = TemplateRecord { id, build_id: uuid::Uuid::new_v4().to_string(), fingerprint };
        let template = Template { folder: self.folder.join(&record.build_id), manifest };
        if let Err(error) = self.build(stock, &template, cloner).await {
            // If this fails too, the next start removes the folder.
            let _ = fs::remove_dir_all(&template.folder);
            return Err(error.context(format!("building the {} template", stock.name)));
        }
        if variant.is_none() {
            // Whatever has outdated the template has outdated its variants.
            store.forget_stock_templates().await?;
        }
        store.put_stock_template(&record).await?;
        self.serve(stock, record, settings)
    }

    pub fn open(&self, build_id: &str) -> Result<Arc<Template>> {
        Template::open(self.folder.join(build_id)).map(Arc::new)
    }

    fn serve(&self, stock: &Stock, record: TemplateRecord, settings: &Settings) -> Result<Served> {
        let template = self.open(&record.build_id)?;
        let working_set =
            settings.start.prefetch.then(|| WorkingSet::load(&template)).transpose()?;
        Ok(Served {
            id: stock.name.into(),
            build_id: record.build_id,
            template,
            working_set: working_set.map(Arc::new),
            standbys: Standbys::default(),
            asked_at: Instant::now().into(),
            retired: CancellationToken::new(),
        })
    }

    /// Removes every build but these, finished or not.
    pub fn keep_only(&self, builds: &HashSet<String>) -> Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.parse::<uuid::Uuid>().is_ok() && !builds.contains(&name) {
                fs::remove_dir_all(entry.path())
                    .with_context(|| format!("removing {}", entry.path().display()))?;
            }
        }
        Ok(())
    }
}

fn row_id(stock: &Stock, variant: Option<Shape>) -> String {
    let suffix = variant.map(|shape| format!("@{}x{}", shape.cpus, shape.memory_mib));
    stock.name.to_owned() + &suffix.unwrap_or_default()
}

fn manifest(
    stock: &Stock,
    variant: Option<Shape>,
    settings: &Settings,
    cloner: &Cloner,
) -> Manifest {
    let hypervisor = cloner.runtime.hypervisor().clone();
    let base = &settings.base;
    Manifest {
        format: Manifest::FORMAT,
        shape: variant.unwrap_or(Shape {
            cpus: base.cpus.unwrap_or(if hypervisor.kvm { 2 } else { 1 }),
            memory_mib: base.memory_mib,
            disk_mib: base.disk_mib,
        }),
        hypervisor,
        agent: Agent {
            protocol: guest_protocol::VERSION,
            envd_version: guest_protocol::ENVD_VERSION.into(),
        },
        memory: settings.start.restore,
        layers: vec!["layer0.erofs".into()],
        disk: Disk { file: "disk.raw".into(), format: "raw".into() },
        defaults: Defaults {
            user: stock.user.into(),
            workdir: None,
            env: stock.env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
        },
    }
}
