//! Variants: a template's layers and start command, captured again in another size, with
//! datasets, for images, or on another hypervisor.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use sandboxd_admission::{Size, VariantClaim};
use sandboxd_artifacts::{LoadedTemplate, Need};
use sandboxd_common::{Error, Result};
use sandboxd_snapshot::{Manifest, Recipe, Shape, Template};
use sandboxd_store::TeamId;

use crate::Templates;
use crate::load::Loaded;

const LEAST_MEMORY_MIB: u32 = 256;
const MAX_DATASETS: usize = 4;
/// A guest's kernel takes 64 bytes of memory for each page of a device. This lets it take a quarter.
const DEVICE_BYTES_PER_MEMORY_BYTE: u64 = 16;
/// Ends the id of a variant that replaces a template which this node can't clone. Such a variant
/// doesn't count against `limits.variants`.
pub const OWN_SIZE: &str = "@own";

/// The id of the template of which `id` is a variant, or else `id` itself.
pub fn root_of(id: &str) -> &str {
    id.split_once('@').map_or(id, |(root, _)| root)
}

/// The ids of the volumes that the variant `id` has as devices.
pub fn datasets_of(id: &str) -> impl Iterator<Item = &str> {
    id.split('+').skip(1)
}

fn is_for_images(id: &str) -> bool {
    id.contains("-images")
}

/// How a variant differs from its template.
#[derive(Debug)]
pub(crate) struct Variant {
    pub shape: Shape,
    pub datasets: Vec<Dataset>,
    /// If this is set, the guest is saved before it has a root, for images of up to so many MiB.
    pub image_mib: Option<u32>,
}

impl Variant {
    fn id(&self, root: &str, own: Shape) -> String {
        let Self { shape, datasets, image_mib } = self;
        if *shape == own && datasets.is_empty() && image_mib.is_none() {
            return format!("{root}{OWN_SIZE}");
        }
        let Shape { cpus, memory_mib, disk_mib } = *shape;
        let disk = if disk_mib == own.disk_mib { String::new() } else { format!("x{disk_mib}") };
        let images = image_mib.map(|mib| format!("-images{mib}")).unwrap_or_default();
        let datasets: String = datasets.iter().flat_map(|it| ["+", &it.id]).collect();
        format!("{root}@{cpus}x{memory_mib}{disk}{images}{datasets}")
    }
}

/// A frozen volume's image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dataset {
    pub id: String,
    pub image: PathBuf,
    pub bytes: u64,
}

/// Those that a guest of this size can have as devices. It mounts the others like any volume.
pub(crate) fn fitting(mut datasets: Vec<Dataset>, shape: Shape, taken_bytes: u64) -> Vec<Dataset> {
    datasets.sort();
    datasets.dedup();
    let mut room =
        (shape.memory_bytes() * DEVICE_BYTES_PER_MEMORY_BYTE).saturating_sub(taken_bytes);
    datasets.retain(|it| room.checked_sub(it.bytes).map(|left| room = left).is_some());
    datasets.truncate(MAX_DATASETS);
    datasets
}

/// Fails if a guest of this size has too little memory for devices of so many bytes.
pub fn check_memory(device_bytes: u64, shape: Shape) -> Result<()> {
    let least_mib = (device_bytes / DEVICE_BYTES_PER_MEMORY_BYTE) >> 20;
    if least_mib > shape.memory_mib.into() {
        let why =
            format!("to map its image and datasets, it needs a memoryMB of {least_mib} or more");
        return Err(Error::Invalid(why));
    }
    Ok(())
}

/// The parts of a size that a request asks for.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Resize {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Resize {
    pub fn applied_to(self, usual: Shape) -> Shape {
        Shape {
            cpus: self.cpus.unwrap_or(usual.cpus),
            memory_mib: self.memory_mib.unwrap_or(usual.memory_mib),
            // The cache keeps an empty disk of each size that a container has had.
            disk_mib: (self.disk_mib.filter(|&mib| mib != usual.disk_mib))
                .map_or(usual.disk_mib, |mib| mib.div_ceil(1024).saturating_mul(1024)),
        }
    }
}

impl Templates {
    /// Returns the template in this size. For a sandbox that mounts volumes, `datasets` has the
    /// frozen ones. The first call for a variant waits for it to be captured. The claim must be
    /// kept until the sandbox has its row.
    pub async fn adapted(
        self: &Arc<Self>,
        team: &TeamId,
        template: Arc<LoadedTemplate>,
        size: Resize,
        datasets: Option<Vec<Dataset>>,
    ) -> Result<(Arc<LoadedTemplate>, Option<VariantClaim>)> {
        let (manifest, root) = (&template.template.manifest, root_of(&template.id));
        let (own, shape) = (manifest.shape, self.resized(manifest.shape, size)?);
        let needs_new_agent = datasets.is_some() && !manifest.mounts_volumes();
        let datasets = fitting(datasets.unwrap_or_default(), shape, 0);
        let variant = Variant { shape, datasets, image_mib: None };
        let id = variant.id(root, own);
        let claim = match id.ends_with(OWN_SIZE) {
            true if !needs_new_agent => return Ok((template, None)),
            true => None,
            false => Some(self.admission.claim_variant(team, &id).await?),
        };
        Ok((self.variant(team, root, template.template.clone(), variant).await?, claim))
    }

    /// Changes a shape as asked, if the limits allow the result.
    pub fn resized(&self, usual: Shape, size: Resize) -> Result<Shape> {
        let (limits, shape) = (&self.admission.limits, size.applied_to(usual));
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
                "memoryMB must be an even number from {LEAST_MEMORY_MIB} to {most_mib} \
                 (limits.max_memory_mib)"
            )));
        }
        let most_mib = self.settings.max_disk_mib.max(usual.disk_mib);
        if !(1..=most_mib).contains(&shape.disk_mib) {
            return Err(Error::Invalid(format!(
                "diskSizeMB, rounded up to whole GiB, must be from 1 to {most_mib} \
                 (builds.max_disk_mib)"
            )));
        }
        Ok(shape)
    }

    pub(crate) async fn variant(
        self: &Arc<Self>,
        team: &TeamId,
        root: &str,
        source: Arc<Template>,
        variant: Variant,
    ) -> Loaded {
        let id = variant.id(root, source.manifest.shape);
        let Variant { shape, datasets, image_mib } = variant;
        let (this, team, row) = (self.clone(), team.clone(), id.clone());
        let open = async move {
            if source.manifest.recipe.systemd {
                this.launcher.require_vms("a template with systemd")?;
            }
            // Nothing is captured for a create that would be refused.
            let size = Size { cpus: shape.cpus, memory_mib: shape.memory_mib };
            let _reservation = this.admission.reserve(&team, size).await?;
            let (old, source_id) = (source.manifest.clone(), source.id());
            let mut manifest = Manifest {
                datasets: datasets.iter().map(|it| it.id.clone()).collect(),
                ..this.launcher.manifest(shape, old.layers.len(), old.defaults, old.recipe)
            };
            if image_mib.is_some() {
                (manifest.is_image, manifest.recipe) = (true, Recipe::default());
                manifest.layer_device_mib = image_mib.filter(|_| this.launcher.has_vms());
            }
            let layers = async {
                let whole = this.artifacts.replication.open_template(&source_id, Need::Whole);
                let images = datasets.into_iter().map(|it| it.image);
                Ok(whole.await?.layer_paths().into_iter().chain(images).collect())
            };
            let is_new = this.store.template(&row).await?.is_none();
            let turn = is_new.then(|| this.variant_turns.lock(team.clone()));
            let _turn = OptionFuture::from(turn).await;
            if is_new {
                this.admission.check_storage(&team, 0)?;
            }
            this.make_room_for(&row).await?;
            let opened =
                Box::pin(this.open_or_capture(Some(&team), &row, &source_id, manifest, layers))
                    .await;
            this.admission.template_added(&team);
            opened
        };
        self.load(&id, open).await
    }

    /// If there are `limits.variants` already, removes the least recently used of those that no
    /// sandbox or snapshot needs.
    async fn make_room_for(&self, id: &str) -> Result<()> {
        let mut rows = self.store.captured_templates().await?;
        // Those for images have as many places again. No sandbox needs one, since it has links.
        rows.retain(|row| {
            row.id.contains('@')
                && !row.id.ends_with(OWN_SIZE)
                && is_for_images(&row.id) == is_for_images(id)
        });
        if id.ends_with(OWN_SIZE)
            || rows.len() < self.admission.limits.variants
            || rows.iter().any(|row| row.id == id)
        {
            return Ok(());
        }
        let (needed, loaded) = (self.store.builds_needed().await?, &self.artifacts.local.loaded);
        let unused = rows.iter().filter(|row| !needed.contains(&row.build_id));
        let Some(row) =
            unused.min_by_key(|row| loaded.peek(&row.id).map(|it| *it.last_used.lock()))
        else {
            let root = &format!("{}@", root_of(id));
            let plain = rows.iter().filter(|row| datasets_of(&row.id).next().is_none());
            let built: Vec<_> = plain.filter_map(|row| row.id.strip_prefix(root)).collect();
            return Err(Error::Invalid(format!(
                "this server builds no more sizes (limits.variants); as cpuCount x memoryMB, it \
                 has the default and [{}]",
                built.join(", ")
            )));
        };
        self.store.forget_template(&row.id).await?;
        loaded.unload(&row.id);
        self.artifacts.released.notify_one();
        Ok(())
    }
}
