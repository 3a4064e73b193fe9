//! Finds a stock template's current build, or makes one.

mod build;

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use guest_image::{AGENT, Cache, Debian, Kernel, Stock, digest};
use sandboxd_snapshot::{Agent, Defaults, Disk, Manifest, Shape, Template, WorkingSet};
use sandboxd_store::{Store, TemplateRecord};

use crate::Settings;
use crate::machine::Cloner;
use crate::standby::Standbys;

/// A template that sandboxes are started from.
#[derive(Debug)]
pub struct Served {
    pub id: String,
    pub build_id: String,
    pub template: Template,
    /// None when prefetch is off.
    pub working_set: Option<Arc<WorkingSet>>,
    pub standbys: Standbys,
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
        settings: &Settings,
        cloner: &Cloner,
        store: &Store,
    ) -> Result<Served> {
        let manifest = manifest(stock, settings, cloner);
        let fingerprint = digest(&[
            AGENT,
            Kernel::cache_key().as_bytes(),
            stock.cache_key().as_bytes(),
            stock.warm_up.as_bytes(),
            &serde_json::to_vec(&manifest)?,
        ]);
        if let Some(record) = store.template(stock.name).await? {
            if record.fingerprint != fingerprint {
                tracing::info!(
                    "the {} template was built with other settings or software",
                    stock.name
                );
            } else {
                match self.open(record, settings) {
                    Ok(served) => return Ok(served),
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }

        let record = TemplateRecord {
            id: stock.name.into(),
            build_id: uuid::Uuid::new_v4().to_string(),
            fingerprint,
        };
        let template = Template { folder: self.folder.join(&record.build_id), manifest };
        if let Err(error) = self.build(stock, &template, cloner).await {
            // If this fails too, the next start removes the folder.
            let _ = fs::remove_dir_all(&template.folder);
            return Err(error.context(format!("building the {} template", stock.name)));
        }
        store.put_stock_template(&record).await?;
        self.open(record, settings)
    }

    fn open(&self, record: TemplateRecord, settings: &Settings) -> Result<Served> {
        let template = Template::open(self.folder.join(&record.build_id))?;
        let working_set =
            settings.start.prefetch.then(|| WorkingSet::load(&template)).transpose()?;
        if let Some(working_set) = &working_set {
            working_set.read_ahead(&template).context("reading the working set")?;
        }
        Ok(Served {
            id: record.id,
            build_id: record.build_id,
            template,
            working_set: working_set.map(Arc::new),
            standbys: Standbys::default(),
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

fn manifest(stock: &Stock, settings: &Settings, cloner: &Cloner) -> Manifest {
    let hypervisor = cloner.runtime.hypervisor().clone();
    let base = &settings.base;
    Manifest {
        format: Manifest::FORMAT,
        shape: Shape {
            cpus: base.cpus.unwrap_or(if hypervisor.kvm { 2 } else { 1 }),
            memory_mib: base.memory_mib,
            disk_mib: base.disk_mib,
        },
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
