//! Shows Buildah the layers that its guest has mounted, as an "additional image store" of the library
//! containers/storage. In place of a layer's files, the store has a link to its mount.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use data_encoding::BASE64;
use guest_protocol::layer_folder;
use sandboxd_oci::{Digest, Settings, full_name};
use serde_json::{Value, json};

use crate::archive::Archive;
use crate::base::BaseFiles;
use crate::scope::assignments;

/// The length of the short names by which the store refers to lower layers.
const LINK_BYTES: usize = 26;

#[derive(Debug)]
pub struct ImageStore {
    images: Vec<StoredImage>,
    /// Whether the guest has each image's layers merged into one, as a container does.
    has_merged_layers: bool,
}

#[derive(Debug)]
struct StoredImage {
    /// As the Dockerfile has them.
    names: Vec<String>,
    files: BaseFiles,
    /// These are made up, since Buildah never reads the tars that they would be digests of.
    diff_ids: Vec<Digest>,
    /// The digest of `config`, which is the image's id.
    id: Digest,
    config: Vec<u8>,
}

impl ImageStore {
    pub fn new(has_merged_layers: bool) -> Self {
        Self { images: Vec::new(), has_merged_layers }
    }

    /// Cached steps apply to an image only if it has the same `salt`.
    pub fn add(&mut self, name: &str, files: BaseFiles, salt: &str) -> Result<()> {
        let count = if self.has_merged_layers { 1 } else { files.layers.len() };
        let settings = settings_for_steps(&files);
        // Images with the same files and other settings must be told apart by their layers.
        let seed = serde_json::to_string(&(&files.id, &settings, salt))?;
        let diff_ids: Vec<_> =
            (0..count).map(|height| Digest::of(format!("{height} {seed}").as_bytes())).collect();
        let config = serde_json::to_vec(&json!({
            "os": "linux",
            "architecture": "amd64",
            "config": settings,
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
            "history": vec![json!({ "created": "2000-01-01T00:00:00Z" }); count],
        }))?;
        let id = Digest::of(&config);
        match self.images.iter_mut().find(|image| image.id == id) {
            Some(same) => same.names.push(name.into()),
            None => self.images.push(StoredImage {
                names: vec![name.into()],
                files,
                diff_ids,
                id,
                config,
            }),
        }
        Ok(())
    }

    /// Lets `alias`, such as a word with a variable, stand for the image `name`.
    pub fn add_alias(&mut self, alias: &str, name: &str) {
        let mut images = self.images.iter_mut();
        if let Some(image) = images.find(|image| image.names.iter().any(|it| it == name)) {
            image.names.push(alias.into());
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.images.iter().flat_map(|image| &image.names).any(|it| it == name)
    }

    pub fn files(&self) -> impl Iterator<Item = &BaseFiles> {
        self.images.iter().map(|image| &image.files)
    }

    /// Splits a built image's layers into the image that it starts from, if any, and its own.
    pub fn split<'a>(&self, diff_ids: &'a [Digest]) -> (Option<&BaseFiles>, &'a [Digest]) {
        let split = self.images.iter().find_map(|image| {
            Some((Some(&image.files), diff_ids.strip_prefix(&image.diff_ids[..])?))
        });
        split.unwrap_or((None, diff_ids))
    }

    /// Buildah can look up only names that a registry could have. It is told of the others with
    /// these values of `--build-context`, which apply only where a name is written in one piece.
    pub fn named_contexts(&self) -> Vec<String> {
        let of = |image: &StoredImage| {
            let others = image.names.iter().filter(|name| stored_name(name).is_none());
            others
                .map(|name| format!("{name}=container-image://{}", image.own_name()))
                .collect::<Vec<_>>()
        };
        self.images.iter().flat_map(of).collect()
    }

    /// Buildah takes `node:20` for `bitnami/node:20`, unless an image has that very name. So these
    /// names are given to one that has no manifest, at which it stops.
    fn shorter_names(&self) -> BTreeSet<String> {
        let names = self.images.iter().flat_map(|image| &image.names);
        let stored: BTreeSet<_> = names.filter_map(|name| stored_name(name)).collect();
        let ends =
            stored.iter().flat_map(|name| name.match_indices('/').map(|(at, _)| &name[at + 1..]));
        ends.filter_map(stored_name).filter(|name| !stored.contains(name)).collect()
    }

    /// Adds the store's files to `tar`, below `folder`.
    pub fn write(&self, tar: &mut Archive, folder: &str) -> Result<()> {
        let (mut layers, mut images, mut mount) = (Vec::new(), Vec::new(), 1);
        for image in &self.images {
            let top = image.write_layers(tar, &format!("{folder}/overlay"), mount, &mut layers)?;
            images.push(image.write_description(tar, &format!("{folder}/overlay-images"), &top)?);
            mount += image.files.layers.len();
        }
        images.push(json!({ "id": Digest::of(b"").hex(), "names": self.shorter_names() }));
        for (kind, records) in [("layers", layers), ("images", images)] {
            let path = format!("{folder}/overlay-{kind}/{kind}");
            tar.add_file(&format!("{path}.json"), &serde_json::to_vec(&records)?)?;
            tar.add_file(&format!("{path}.lock"), b"")?;
        }
        Ok(())
    }
}

impl StoredImage {
    fn own_name(&self) -> String {
        format!("localhost/base:{}", &self.id.hex()[..12])
    }

    /// Returns the id of the topmost. `first_mount` is the index of the lowest among the guest's.
    fn write_layers(
        &self,
        tar: &mut Archive,
        folder: &str,
        first_mount: usize,
        records: &mut Vec<Value>,
    ) -> Result<String> {
        let (mut parent, mut lower) = (None::<String>, Vec::new());
        for (mount, diff_id) in (first_mount..).zip(&self.diff_ids) {
            // Buildah works out this id itself, and copies any layer that has another.
            let chained = |parent| Digest::of(format!("{parent}+{}", diff_id.hex()).as_bytes());
            let id = parent.as_ref().map_or(diff_id.clone(), chained).hex().to_owned();
            let link = id[..LINK_BYTES].to_ascii_uppercase();
            tar.add_symlink(&format!("{folder}/{id}/diff"), &layer_folder(mount))?;
            tar.add_symlink(&format!("{folder}/l/{link}"), &format!("../{id}/diff"))?;
            tar.add_file(&format!("{folder}/{id}/link"), link.as_bytes())?;
            if !lower.is_empty() {
                tar.add_file(&format!("{folder}/{id}/lower"), lower.join(":").as_bytes())?;
            }
            lower.insert(0, format!("l/{link}"));
            records.push(json!({
                "id": id,
                "parent": parent,
                "diff-digest": diff_id,
                "diff-size": 1,
                "compressed-diff-digest": diff_id,
                "compressed-size": 1,
            }));
            parent = Some(id);
        }
        parent.context("the image has no layers")
    }

    /// Returns the image's record.
    fn write_description(&self, tar: &mut Archive, folder: &str, top_layer: &str) -> Result<Value> {
        let blob = |kind: &str, digest: &Digest, size: usize| json!({ "mediaType": format!("application/vnd.docker.{kind}"), "digest": digest, "size": size });
        let layers =
            self.diff_ids.iter().map(|digest| blob("image.rootfs.diff.tar.gzip", digest, 1));
        let manifest = serde_json::to_vec(&json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": blob("container.image.v1+json", &self.id, self.config.len()),
            "layers": layers.collect::<Vec<_>>(),
        }))?;
        let (folder, config_key) = (format!("{folder}/{}", self.id.hex()), self.id.to_string());
        tar.add_file(&format!("{folder}/manifest"), &manifest)?;
        tar.add_file(&format!("{folder}/={}", BASE64.encode(config_key.as_bytes())), &self.config)?;
        let names = self.names.iter().filter_map(|name| stored_name(name)).chain([self.own_name()]);
        Ok(json!({
            "id": self.id.hex(),
            "names": names.collect::<BTreeSet<_>>(),
            "layer": top_layer,
            "digest": Digest::of(&manifest),
            "big-data-names": ["manifest", config_key],
        }))
    }
}

/// Buildah takes an archive's name for a file's, even where a registry could have it.
fn stored_name(name: &str) -> Option<String> {
    let is_archive = ["oci-archive:", "docker-archive:"].iter().any(|kind| name.starts_with(kind));
    full_name(name).ok().filter(|_| !is_archive)
}

/// Steps get a template's build variables too.
fn settings_for_steps(files: &BaseFiles) -> Settings {
    let mut settings = files.settings.clone();
    if let Some(recipe) = &files.recipe {
        let mut env = crate::images::defaults_of(&settings).env;
        env.extend(recipe.env.clone());
        settings.env = Some(assignments(&env));
    }
    settings
}
