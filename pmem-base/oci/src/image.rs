//! Finds an image's x86-64 manifest, and reads its layers. Every part is checked against its
//! digest.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio_util::io::ReaderStream;

use crate::chunks::read_small;
use crate::digest::Digest;
use crate::{Chunks, Repository};

const MAX_INDEX_DEPTH: usize = 4;
const MAX_DESCRIPTION_BYTES: usize = 256 << 10;
const MAX_LAYERS: usize = 200;

#[derive(Debug)]
pub enum Source {
    Registry(Arc<Repository>),
    /// An unpacked OCI layout, or the output of `docker save`.
    Folder(PathBuf),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    /// That of the registry's manifest or index.
    pub digest: Option<Digest>,
    /// Lowest first.
    pub layers: Vec<Layer>,
    pub settings: Settings,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Layer {
    blob: Blob,
    /// Its digest after decompression, which whoever decompresses it must check.
    pub diff_id: Digest,
}

impl Layer {
    /// One that no [`Source`] has.
    pub fn of_diff_id(diff_id: Digest) -> Self {
        Self { blob: Blob::Named(String::new()), diff_id }
    }

    /// Its length as it is read, or 0 if that is not known.
    pub fn bytes(&self) -> u64 {
        match &self.blob {
            Blob::Described(it) => it.size,
            Blob::Named(_) => 0,
        }
    }
}

/// An image's defaults for the commands that run in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    /// These three matter only to a Dockerfile that starts from the image.
    pub entrypoint: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    pub on_build: Option<Vec<String>>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Blob {
    Described(Descriptor),
    Named(String),
}

/// An image index, which has only `manifests`, or a manifest, which has only the other fields.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Descriptor {
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<Digest>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaved {
    config: String,
    layers: Vec<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

impl Source {
    pub async fn describe(&self) -> Result<Image> {
        let mut digest = None;
        let (config, layers) = match self {
            Source::Registry(repository) => {
                let top =
                    read_small(repository.get("manifests", &repository.version).await?).await?;
                if repository.version.contains(':') {
                    let asked =
                        Digest::try_from(repository.version.clone()).map_err(anyhow::Error::msg)?;
                    asked.expect(&Digest::of(&top)).context("the manifest is damaged")?;
                }
                digest = Some(Digest::of(&top));
                self.descend(parse(&top, "manifest")?).await?
            }
            Source::Folder(folder) => {
                match (read_file(folder, "index.json"), read_file(folder, "manifest.json")) {
                    (Ok(index), _) => {
                        self.descend(parse(&read_small(index).await?, "index")?).await?
                    }
                    (_, Ok(list)) => {
                        let [saved]: [DockerSaved; 1] =
                            parse(&read_small(list).await?, "list, which must name one image")?;
                        (
                            Blob::Named(saved.config),
                            saved.layers.into_iter().map(Blob::Named).collect(),
                        )
                    }
                    _ => bail!(
                        "the archive has no index.json and no manifest.json; `docker save` makes \
                         one that does"
                    ),
                }
            }
        };
        let config: Config = parse(
            &read_small(self.read("blobs", &config).await?).await.context("reading the config")?,
            "config",
        )?;
        ensure!(
            config.platform.is_ours(),
            "it is for {}, and not for linux/amd64",
            config.platform.name()
        );
        ensure!(layers.len() <= MAX_LAYERS, "it has over {MAX_LAYERS} layers");
        ensure!(
            layers.len() == config.rootfs.diff_ids.len(),
            "its manifest and its config list different layers"
        );
        let layers = layers.into_iter().zip(config.rootfs.diff_ids);
        let layers = layers.map(|(blob, diff_id)| Layer { blob, diff_id }).collect();
        let image = Image { digest, layers, settings: config.config.unwrap_or_default() };
        ensure!(
            serde_json::to_vec(&image)?.len() <= MAX_DESCRIPTION_BYTES,
            "its variables and its list of layers have over {} KiB",
            MAX_DESCRIPTION_BYTES >> 10
        );
        Ok(image)
    }

    pub async fn read_layer(&self, layer: &Layer) -> Result<Chunks> {
        self.read("blobs", &layer.blob).await
    }

    /// Follows an index or a manifest down to the config and the layers.
    async fn descend(&self, mut document: Document) -> Result<(Blob, Vec<Blob>)> {
        for _ in 0..MAX_INDEX_DEPTH {
            let Some(listed) = document.manifests else {
                let config = document
                    .config
                    .context("its manifest has no config; schema 1 is not supported")?;
                return Ok((
                    Blob::Described(config),
                    document.layers.into_iter().flatten().map(Blob::Described).collect(),
                ));
            };
            let platforms: Vec<_> =
                listed.iter().flat_map(|one| &one.platform).map(Platform::name).collect();
            let fitting = listed
                .into_iter()
                .filter(|one| one.platform.as_ref().is_none_or(Platform::is_ours));
            // The lowest variant runs on any CPU.
            let chosen = fitting.min_by_key(|one| {
                one.platform.as_ref().and_then(|platform| platform.variant.clone())
            });
            let chosen = chosen.with_context(|| {
                format!("it is for {}, and not for linux/amd64", platforms.join(", "))
            })?;
            let bytes = read_small(self.read("manifests", &Blob::Described(chosen)).await?).await;
            document = parse(&bytes.context("reading the manifest")?, "manifest")?;
        }
        bail!("its indexes are nested over {MAX_INDEX_DEPTH} deep")
    }

    async fn read(&self, kind: &str, blob: &Blob) -> Result<Chunks> {
        match (self, blob) {
            (Self::Registry(repository), Blob::Described(it)) => {
                Ok(checked(repository.get(kind, &it.digest.to_string()).await?, it))
            }
            (Self::Folder(folder), Blob::Described(it)) => {
                Ok(checked(read_file(folder, &format!("blobs/sha256/{}", it.digest.hex()))?, it))
            }
            (Self::Folder(folder), Blob::Named(name)) => read_file(folder, name),
            (Self::Registry(_), Blob::Named(_)) => unreachable!("only an archive names its files"),
        }
    }
}

/// Verifies a stream against its descriptor. On a mismatch, the stream fails instead of yielding
/// its last chunk.
fn checked(chunks: Chunks, described: &Descriptor) -> Chunks {
    let start = (chunks, Sha256::new(), described.size, described.digest.clone());
    let step = async |(mut chunks, mut hasher, left, digest): (Chunks, Sha256, u64, Digest)| {
        let Some(chunk) = chunks.try_next().await? else {
            return digest.expect(&hasher.into()).context("it is damaged").map(|()| None);
        };
        hasher.update(&chunk);
        let left = left
            .checked_sub(chunk.len() as u64)
            .context("it is damaged: it is larger than its manifest says")?;
        if left == 0 {
            digest.expect(&hasher.clone().into()).context("it is damaged")?;
        }
        Ok(Some((chunk, (chunks, hasher, left, digest))))
    };
    stream::try_unfold(start, step).boxed()
}

/// Opens a file of an unpacked archive. The name and any symlinks are untrusted, so they are
/// resolved inside `folder`.
fn read_file(folder: &Path, name: &str) -> Result<Chunks> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = openat2(File::open(folder)?, name, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    let file = File::from(file.with_context(|| format!("opening {name:?} in the archive"))?);
    Ok(ReaderStream::with_capacity(tokio::fs::File::from(file), 256 << 10).err_into().boxed())
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("reading its {what}"))
}
