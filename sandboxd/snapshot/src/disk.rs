//! A snapshot's disk: a short chain of qcow2 layers on the template's.
//!
//! Layers inherited from the parent snapshot are hard links. We write the new layer ourselves, from
//! the clusters of the guest's overlay, so no hypervisor is ever given tables that another one
//! wrote.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pmem_base::qcow2::{Backing, CLUSTER_BYTES, Layer, LayerWriter, clusters_with_data};
use rustix::fs::{Advice, fadvise};

use crate::Template;

/// Each layer slows every read that passes through it, and Cloud Hypervisor opens at most ten.
pub(crate) const MAX_LAYERS: usize = 6;

/// Where a VMM sees the template's folder, and the layers.
#[derive(Clone, Copy, Debug)]
pub struct DiskPaths {
    pub template: &'static str,
    pub layers: &'static str,
}

impl DiskPaths {
    /// The path and format of the backing file for a layer or overlay at index `height` in the
    /// chain.
    pub fn below<'a>(&self, height: usize, template: &'a Template) -> (String, &'a str) {
        let disk = &template.manifest.disk;
        match height.checked_sub(1) {
            Some(layer) => (format!("{}/{}", self.layers, layer_name(layer)), "qcow2"),
            None => (format!("{}/{}", self.template, disk.file), &disk.format),
        }
    }
}

/// The file that a guest writes to.
#[derive(Clone, Debug)]
pub enum Written {
    Overlay(PathBuf),
    /// An overlay whose VMM, or host, has died.
    Interrupted(PathBuf),
    /// A container's raw image, which holds the whole disk.
    Raw(PathBuf),
}

impl Written {
    /// What the file takes on disk now, which is about the most that saving it writes.
    pub fn allocated_bytes(&self) -> u64 {
        let (Self::Overlay(path) | Self::Interrupted(path) | Self::Raw(path)) = self;
        path.metadata().map_or(0, |file| std::os::unix::fs::MetadataExt::blocks(&file) * 512)
    }
}

pub(crate) fn layer_name(layer: usize) -> String {
    format!("{layer}.qcow2")
}

pub(crate) fn count(folder: &Path) -> usize {
    (0..).take_while(|&layer| folder.join(layer_name(layer)).exists()).count()
}

pub(crate) fn open(folder: &Path, layer: usize, bytes: u64) -> Result<Layer> {
    let name = layer_name(layer);
    Layer::open(&folder.join(&name), bytes)
        .with_context(|| format!("reading the disk layer {name}"))
}

/// Makes hard links to the lowest `count` layers.
pub(crate) fn link(from: &Path, count: usize, to: &Path) -> Result<()> {
    let link = |name: String| fs::hard_link(from.join(&name), to.join(&name));
    (0..count).map(layer_name).try_for_each(link).context("linking a disk layer")
}

/// Hashes a layer's logical content, so that damage to its tables is detected too.
pub(crate) fn digest(folder: &Path, layer: usize, bytes: u64) -> Result<String> {
    let (layer, mut hasher, mut data) =
        (open(folder, layer, bytes)?, blake3::Hasher::new(), [0; CLUSTER_BYTES]);
    for &(index, cluster) in layer.clusters() {
        layer.read(cluster, &mut data)?;
        hasher.update(&index.to_le_bytes()).update(&data);
    }
    Ok(hasher.finalize().to_string())
}

#[derive(Debug)]
pub(crate) struct SavedDisk {
    /// How many of the parent's layers the snapshot links to.
    pub kept: usize,
    /// The new layer on top of those, not yet synced, and its digest.
    pub new: Option<(File, String)>,
}

/// Saves the disk that the guest sees as layers in `folder`. `written` must be based either on the
/// layers in `parent`, or on older layers whose differences from those it contains.
pub(crate) fn save(
    written: &Written,
    parent: Option<&Path>,
    template: &Template,
    paths: DiskPaths,
    folder: &Path,
) -> Result<SavedDisk> {
    let bytes = template.manifest.shape.disk_bytes();
    let (mut layers, mut kept) = (Vec::new(), 0);
    if let Some(parent) = parent {
        layers =
            (0..count(parent)).map(|layer| open(parent, layer, bytes)).collect::<Result<_>>()?;
        kept =
            layers_to_keep(&layers.iter().map(|layer| layer.clusters().len()).collect::<Vec<_>>());
        link(parent, kept, folder)?;
    }
    let bottom = File::open(template.folder.join(&template.manifest.disk.file))?;
    let bottom_clusters = bottom.metadata()?.len() / CLUSTER_BYTES as u64;
    let top = match written {
        Written::Overlay(path) => Layer::open(path, bytes),
        Written::Interrupted(path) => Layer::salvage(path, bytes),
        // A hole in a raw disk reads as zeros, so it must override any data in the layers below.
        Written::Raw(path) => {
            let below = layers.iter().flat_map(|layer| layer.clusters()).map(|cluster| cluster.0);
            Layer::of_raw(path, below.chain(clusters_with_data(&bottom)?))
        }
    };
    layers.push(top.context("reading the sandbox's disk")?);
    let (below, merged) = layers.split_at(kept);
    let topmost: BTreeMap<_, _> = (merged.iter())
        .flat_map(|layer| {
            layer.clusters().iter().map(move |&(index, cluster)| (index, (layer, cluster)))
        })
        .collect();

    let path = folder.join(layer_name(kept));
    let file = File::options().write(true).create_new(true).mode(0o444).open(&path)?;
    let (backing, format) = paths.below(kept, template);
    let mut writer = LayerWriter::new(&file, Backing { path: &backing, format, bytes })?;
    let (mut hasher, mut new, mut old) =
        (blake3::Hasher::new(), [0; CLUSTER_BYTES], [0; CLUSTER_BYTES]);
    for (index, (layer, cluster)) in topmost {
        layer.read(cluster, &mut new)?;
        match below.iter().rev().find_map(|layer| Some((layer, layer.find(index)?))) {
            Some((layer, cluster)) => layer.read(cluster, &mut old)?,
            // The disk has grown.
            None if index >= bottom_clusters => old.fill(0),
            None => bottom.read_exact_at(&mut old, index * CLUSTER_BYTES as u64)?,
        }
        if new != old {
            writer.put(index, &new)?;
            hasher.update(&index.to_le_bytes()).update(&new);
        }
    }
    writer.finish()?;
    // The VMM bypasses the page cache, so the pages that we have read of its file are of no further
    // use.
    fadvise(layers[layers.len() - 1].file(), 0, None, Advice::DontNeed)?;
    if hasher.count() == 0 {
        fs::remove_file(path)?;
        return Ok(SavedDisk { kept, new: None });
    }
    Ok(SavedDisk { kept, new: Some((file, hasher.finalize().to_string())) })
}

/// Decides how many of the lowest layers to keep; the others are merged into the new one. A full
/// chain is merged from the lowest layer that is no larger than all above it together, so that a
/// large layer is copied again only when as much has been written since.
fn layers_to_keep(sizes: &[usize]) -> usize {
    if sizes.len() < MAX_LAYERS {
        return sizes.len();
    }
    let outgrown = (0..sizes.len()).find(|&layer| sizes[layer] <= sizes[layer + 1..].iter().sum());
    outgrown.unwrap_or(usize::MAX).min(MAX_LAYERS - 1)
}
