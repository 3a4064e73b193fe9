//! Gets an image's layers into a team's cache. Each is converted once, for all images that have it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use guest_image::digest;
use parking_lot::Mutex;
use sandboxd_converter::Kind;
use sandboxd_oci::{
    AddressCheck, Chunks, Credentials, Digest, Image, Layer, Repository, Settings, Source,
    registry_of,
};
use sandboxd_snapshot::Defaults;
use sandboxd_store::TeamId;
use sandboxd_templates::ImageFiles;
use tokio::task::spawn_blocking;

use super::login;
use crate::cache::{CachedFile, Scratch};
use crate::tools::BuildTools;

/// It counts only the layers that the cache lacked, in bytes as they are downloaded.
#[derive(Debug, Default)]
pub struct Progress {
    pub bytes: AtomicU64,
    pub done_bytes: AtomicU64,
}

pub trait LayerSource: Send + Sync {
    /// The layer's tar, which may be compressed.
    fn read<'a>(&'a self, layer: &'a Layer) -> BoxFuture<'a, Result<Chunks>>;
}

impl LayerSource for Source {
    fn read<'a>(&'a self, layer: &'a Layer) -> BoxFuture<'a, Result<Chunks>> {
        self.read_layer(layer).boxed()
    }
}

pub struct Pull<'a> {
    pub tools: &'a BuildTools,
    pub team: &'a TeamId,
    /// It gets a link to each layer.
    pub scratch: &'a Scratch,
    pub progress: &'a Arc<Progress>,
    pub say: &'a (dyn Fn(&str) + Sync),
}

impl Pull<'_> {
    /// With no login of the caller's, a team that the operator has named uses the operator's.
    pub async fn registry(&self, name: &str, login: Option<Credentials>) -> Result<Source> {
        let login = match login {
            None => self.operators_login(registry_of(name)?).await?,
            given => given,
        };
        let repository =
            Repository::new(name, login, &self.tools.settings.mirrors, self.address_check()?);
        Ok(Source::Registry(repository?.into()))
    }

    /// The registry is asked each time, since a tag moves and a right to pull can end. But it is
    /// asked for a manifest only once.
    pub async fn describe(&self, source: &Source) -> Result<Image> {
        let (cache, key) = (&self.tools.cache, |digest: &Digest| format!("manifest {digest}"));
        if let Source::Registry(repository) = source
            && let Some(digest) = repository.current_digest().await?
            && let Some(file) = cache.get(self.team, &key(&digest), self.scratch).await?
            && let Ok(image) = serde_json::from_slice(&tokio::fs::read(file.path).await?)
        {
            return Ok(image);
        }
        let _turn = self.tools.turns.to_describe.take(self.team).await?;
        let (image, path) = (source.describe().await?, self.scratch.new_path());
        ensure!(!image.layers.is_empty(), "it has no files");
        if let Some(digest) = &image.digest {
            let json = serde_json::to_vec(&image)?;
            self.tools.admission.check_storage(self.team, json.len() as u64)?;
            tokio::fs::write(&path, json).await?;
            cache.put(self.team, &key(digest), &path).await?;
            cache.changed.notify_one();
        }
        Ok(image)
    }

    pub async fn has(&self, layer: &Layer) -> Result<bool> {
        Ok(self.tools.cache.has(self.team, &key_of(layer)).await?)
    }

    /// `source` is awaited only if a layer is missing.
    pub async fn files<S: LayerSource>(
        &self,
        image: &Image,
        source: impl Future<Output = Result<S>>,
    ) -> Result<ImageFiles> {
        // overlayfs takes no layer twice, and the upper of two equal ones hides all of the lower.
        let is_topmost = |(index, layer): &(usize, &Layer)| {
            image.layers[index + 1..].iter().all(|upper| upper.diff_id != layer.diff_id)
        };
        let layers: Vec<_> = image.layers.iter().enumerate().filter(is_topmost).collect();
        let mut missing = Vec::new();
        for &(index, layer) in &layers {
            if !self.has(layer).await? {
                missing.push((index, layer));
            }
        }
        let mut converted = HashMap::new();
        if !missing.is_empty() {
            converted = self.convert_all(&source.await?, image, missing).await?;
        }
        // Only now, so that a slow pull keeps no file that counts against nobody.
        let (mut files, mut bytes) = (Vec::new(), 0);
        for (index, layer) in layers {
            let file = match converted.remove(&index) {
                Some(file) => file,
                None => self
                    .cached(layer)
                    .await?
                    .context("a layer has just left the cache; try again")?,
            };
            bytes += tokio::fs::metadata(&file.path).await?.len();
            files.push(file);
        }
        self.check_size(image, bytes)?;
        Ok(ImageFiles {
            id: digest(&files.iter().map(|file| file.id.as_bytes()).collect::<Vec<_>>()),
            layers: files.into_iter().map(|file| file.path).collect(),
            bytes,
            defaults: defaults_of(&image.settings),
        })
    }

    /// Returns the layers by their indexes, without those that another pull has converted.
    async fn convert_all(
        &self,
        source: &dyn LayerSource,
        image: &Image,
        layers: Vec<(usize, &Layer)>,
    ) -> Result<HashMap<usize, CachedFile>> {
        let compressed = layers.iter().map(|(_, layer)| layer.bytes()).fold(0, u64::saturating_add);
        self.progress.bytes.store(compressed, Relaxed);
        // The cache may drop a layer that this still holds.
        let (claim, mut conversions) =
            (&Mutex::new((self.tools.admission.claim_storage(self.team), 0)), Vec::new());
        for (index, layer) in layers {
            let name = format!("layer {} of {}", index + 1, image.layers.len());
            conversions.push(async move {
                let Some(file) = self.convert(source, layer, &name).await.context(name)? else {
                    return anyhow::Ok(None);
                };
                let length = tokio::fs::metadata(&file.path).await?.len();
                let (claim, bytes) = &mut *claim.lock();
                *bytes += length;
                self.check_size(image, *bytes)?;
                claim.grow_to(*bytes)?;
                Ok(Some((index, file)))
            });
        }
        Ok(try_join_all(conversions).await?.into_iter().flatten().collect())
    }

    fn check_size(&self, image: &Image, bytes: u64) -> Result<()> {
        let padding = image.layers.len() as u64 * pmem_base::PMEM_ALIGNMENT;
        let most = u64::from(self.tools.settings.max_unpacked_mib) << 20;
        ensure!(bytes <= most + padding, "it is too large for builds.max_unpacked_mib");
        Ok(())
    }

    async fn cached(&self, layer: &Layer) -> Result<Option<CachedFile>> {
        self.tools.cache.get(self.team, &key_of(layer), self.scratch).await
    }

    async fn convert(
        &self,
        source: &dyn LayerSource,
        layer: &Layer,
        name: &str,
    ) -> Result<Option<CachedFile>> {
        let (tools, team) = (self.tools, self.team);
        let _alone = tools.turns.of_layers.lock((team.clone(), key_of(layer))).await;
        if self.has(layer).await? {
            self.progress.done_bytes.fetch_add(layer.bytes(), Relaxed);
            return Ok(None);
        }
        let room = tools.room(team)?;
        ensure!(
            layer.bytes() <= room.bytes,
            "it is too large for builds.max_unpacked_mib, or for the storage that the team has left"
        );
        let tar = async {
            (self.say)(&match layer.bytes() {
                0 => format!("Converting {name}"),
                bytes => format!("Converting {name} ({} KiB)", bytes >> 10),
            });
            let progress = self.progress.clone();
            let count = move |chunk: &bytes::Bytes| {
                progress.done_bytes.fetch_add(chunk.len() as u64, Relaxed);
            };
            Ok(source.read(layer).await?.inspect_ok(count).boxed())
        };
        let (path, found) = tools.convert(team, Kind::Layer, tar, self.scratch).await?;
        layer.diff_id.expect(&found).context("unpacked, it is not what the config lists")?;
        let file = tools.cache.put(team, &key_of(layer), &path).await?;
        tools.cache.changed.notify_one();
        Ok(Some(file))
    }

    async fn operators_login(&self, registry: String) -> Result<Option<Credentials>> {
        let (BuildTools { settings, store, .. }, mut is_named) = (self.tools, false);
        for name in &settings.docker_config_teams {
            is_named |= store.team_named(name).await?.is_some_and(|it| it.id == *self.team);
        }
        let Some(config) = settings.docker_config.clone().filter(|_| is_named) else {
            return Ok(None);
        };
        spawn_blocking(move || login::find(&config, &registry)).await?.map_err(|error| {
            // A helper's output is for the operator's eyes.
            tracing::warn!("reading builds.docker_config: {error:#}");
            anyhow!("the operator's login can't be read (builds.docker_config); the daemon's log says why")
        })
    }

    /// A pull may reach only the addresses that a sandbox may.
    fn address_check(&self) -> Result<AddressCheck> {
        let filter = Arc::new(self.tools.templates.launcher.egress.address_filter()?);
        Ok(Arc::new(move |address| {
            let filter = filter.clone();
            async move { matches!(address, IpAddr::V4(address) if filter.admits(address).await) }
                .boxed()
        }))
    }
}

fn key_of(layer: &Layer) -> String {
    format!("oci layer {}", layer.diff_id)
}

/// `user` is empty if the image names none.
pub fn defaults_of(settings: &Settings) -> Defaults {
    let variables = settings.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let workdir = settings.working_dir.as_deref().filter(|folder| !folder.is_empty());
    Defaults {
        user: settings.user.clone().unwrap_or_default(),
        workdir: workdir.map(|folder| format!("/{}", folder.trim_start_matches('/'))),
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
    }
}
