//! Makes a template of an image's layers, with no boot.
//!
//! A variant of `base` is saved before its guest has mounted a root. An image's template has hard
//! links to that one's memory and state, and to its own layers. No row refers to it, so it lasts
//! only as long as its sandboxes and their snapshots.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use guest_image::{BASE, digest};
use parking_lot::Mutex;
use sandboxd_artifacts::{LoadedTemplate, Need};
use sandboxd_common::{Error, KeyedLocks, Result};
use sandboxd_snapshot::{Defaults, Manifest, Shape, Template, WorkingSet};
use sandboxd_store::TeamId;
use tokio::task::spawn_blocking;

use crate::load::Loaded;
use crate::variants::{Variant, check_memory, fitting};
use crate::{Dataset, Resize, Templates};

/// The device for the layers has this size or a doubling of it, so few guests need saving. The
/// layer of `base` must fit, since the saved guest is tried with that.
const LEAST_DEVICE_MIB: u32 = 2048;
/// As on E2B, for templates that are built.
const USUAL_MEMORY_MIB: u32 = 1024;
const MAX_REMEMBERED: usize = 100_000;

/// An image whose layers have been converted.
#[derive(Debug)]
pub struct ImageFiles {
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    /// Differs whenever the layers' files do.
    pub id: String,
    pub bytes: u64,
    pub defaults: Defaults,
}

/// The template that was last made of each image. It may have been removed since.
#[derive(Debug, Default)]
pub(crate) struct ImageTemplates {
    ids: Mutex<HashMap<String, String>>,
    turns: KeyedLocks<String>,
}

impl Templates {
    /// The size of an image's sandboxes, or of a build's, if the limits allow what is asked for.
    pub fn shape_for_image(&self, size: Resize) -> Result<Shape> {
        let usual_mib = USUAL_MEMORY_MIB.min(self.admission.limits.max_memory_mib);
        let memory_mib = size.memory_mib.or(Some(usual_mib));
        self.resized(self.default_shape(), Resize { memory_mib, ..size })
    }

    /// The first call for a size waits for a guest to be saved.
    pub async fn of_image(
        self: &Arc<Self>,
        team: &TeamId,
        image: &ImageFiles,
        shape: Shape,
        datasets: Vec<Dataset>,
    ) -> Loaded {
        let image_mib = self.device_mib(image, shape)?;
        let datasets = fitting(datasets, shape, u64::from(image_mib) << 20);
        let base = self.stock(&BASE).await?.template.clone();
        let variant = Variant { shape, datasets, image_mib: Some(image_mib) };
        let saved = self.variant(team, BASE.name, base, variant).await?;

        let (saved_id, defaults) = (saved.template.id(), format!("{:?}", image.defaults));
        let key = digest(&[team.as_str(), &saved_id, &image.id, &defaults].map(str::as_bytes));
        let _turn = self.images.turns.lock(key.clone()).await;
        let known = self.images.ids.lock().get(&key).cloned();
        let template = match known.and_then(|id| self.artifacts.local.templates.open(&id).ok()) {
            Some(template) => template,
            None => self.link_image(&saved_id, image).await?,
        };
        let mut ids = self.images.ids.lock();
        if ids.len() >= MAX_REMEMBERED {
            ids.clear();
        }
        ids.insert(key, template.id());
        let loaded = LoadedTemplate::new(template.id(), template, None);
        let (working_set, shared_pages) = (saved.working_set.clone(), saved.shared_pages.clone());
        Ok(Arc::new(LoadedTemplate { working_set, shared_pages, ..loaded }))
    }

    /// Opens an image's template that another node has made. Returns none if this node can't clone
    /// it.
    pub async fn of_remote_image(&self, id: &str) -> Result<Option<Arc<LoadedTemplate>>> {
        let template = self.artifacts.replication.open_template(id, Need::Readable).await?;
        if !self.launcher.can_clone(&template.manifest) {
            return Ok(None);
        }
        let prefetch = self.settings.prefetch;
        let load = move || {
            let working_set = prefetch.then(|| WorkingSet::load(&template)).transpose()?;
            Ok(Some(LoadedTemplate::new(template.id(), template, working_set).into()))
        };
        spawn_blocking(load).await?
    }

    fn device_mib(&self, image: &ImageFiles, shape: Shape) -> Result<u32> {
        if !self.launcher.has_vms() {
            return Ok(0);
        }
        if !self.launcher.can_partition() {
            let why = "a sandbox can start from an image only with start.root = \"pmem\"";
            return Err(Error::Unsupported(why.into()));
        }
        let mib = image.bytes.div_ceil(1 << 20).next_power_of_two().max(LEAST_DEVICE_MIB.into());
        check_memory(mib << 20, shape)?;
        Ok(mib.try_into().context("the image is too large")?)
    }

    async fn link_image(&self, saved_id: &str, image: &ImageFiles) -> Result<Arc<Template>> {
        let saved = self.artifacts.replication.open_template(saved_id, Need::Whole).await?;
        // They are named unlike the layer of `base`, whose pages the working set lists.
        let names = (0..image.layers.len()).map(|height| format!("image{height}.erofs"));
        let (layers, defaults) = (names.collect(), image.defaults.clone());
        let manifest = Manifest { layers, defaults, ..saved.manifest.clone() };
        let template = self.artifacts.local.templates.allocate(manifest);
        let (new, layers) = (template.clone(), image.layers.clone());
        spawn_blocking(move || new.link_with_layers(&saved, layers)).await??;
        self.artifacts.replication.register_template(&template).await?;
        Ok(template)
    }
}
