//! Gets an image's layers into a team's cache. Each is converted once, for all images that have it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use guest_image::digest;
use sandboxd_converter::Kind;
use sandboxd_oci::{
    AddressCheck, Credentials, Digest, Image, Layer, Repository, Source, registry_of,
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
        let (image, path) = (source.describe().await?, self.scratch.new_path());
        ensure!(!image.layers.is_empty(), "it has no files");
        if let Some(digest) = &image.digest {
            tokio::fs::write(&path, serde_json::to_vec(&image)?).await?;
            cache.put(self.team, &key(digest), &path).await?;
        }
        Ok(image)
    }

    pub async fn all_of(&self, source: Source) -> Result<ImageFiles> {
        self.files(&self.describe(&source).await?, async { Ok(source) }).await
    }

    /// `source` is awaited only if a layer is missing.
    pub async fn files(
        &self,
        image: &Image,
        source: impl Future<Output = Result<Source>>,
    ) -> Result<ImageFiles> {
        // overlayfs takes no layer twice, and the upper of two equal ones hides all of the lower.
        let is_topmost = |(index, layer): &(usize, &Layer)| {
            image.layers[index + 1..].iter().all(|upper| upper.diff_id != layer.diff_id)
        };
        let layers: Vec<_> = image.layers.iter().enumerate().filter(is_topmost).collect();
        let (mut cached, mut missing) = (Vec::new(), None);
        for (_, layer) in &layers {
            let file = self.cached(layer).await?;
            if file.is_none() {
                missing = Some(layer.bytes().saturating_add(missing.unwrap_or(0)));
            }
            cached.push(file);
        }
        self.progress.bytes.store(missing.unwrap_or(0), Relaxed);
        let source = if missing.is_some() { Some(source.await?) } else { None };

        let (bytes, count, mut gets) = (&AtomicU64::new(0), image.layers.len(), Vec::new());
        // Each layer's file is padded by less than 2 MiB.
        let most = (u64::from(self.tools.settings.max_unpacked_mib) + 2 * count as u64) << 20;
        for ((index, layer), cached) in layers.into_iter().zip(cached) {
            let (name, source) = (format!("layer {} of {count}", index + 1), source.as_ref());
            gets.push(async move {
                let file = match cached {
                    Some(file) => file,
                    None => {
                        let source = source.expect("a layer is missing");
                        self.convert(source, layer, &name).await.context(name)?
                    }
                };
                let length = tokio::fs::metadata(&file.path).await?.len();
                let sum = bytes.fetch_add(length, Relaxed) + length;
                ensure!(sum <= most, "it is too large for builds.max_unpacked_mib");
                Ok(file)
            });
        }
        let files = try_join_all(gets).await?;
        Ok(ImageFiles {
            id: digest(&files.iter().map(|file| file.id.as_bytes()).collect::<Vec<_>>()),
            layers: files.into_iter().map(|file| file.path).collect(),
            bytes: bytes.load(Relaxed),
            defaults: defaults_of(image),
        })
    }

    async fn cached(&self, layer: &Layer) -> Result<Option<CachedFile>> {
        self.tools.cache.get(self.team, &key_of(layer), self.scratch).await
    }

    async fn convert(&self, source: &Source, layer: &Layer, name: &str) -> Result<CachedFile> {
        let (tools, team) = (self.tools, self.team);
        let _alone = tools.turns.of_layers.lock((team.clone(), key_of(layer))).await;
        if let Some(file) = self.cached(layer).await? {
            self.progress.done_bytes.fetch_add(layer.bytes(), Relaxed);
            return Ok(file);
        }
        let room = tools.room(team)?;
        ensure!(
            layer.bytes() <= room.bytes,
            "it is too large for builds.max_unpacked_mib, or for the storage that the team has left"
        );
        let tar = async {
            (self.say)(&format!("Converting {name} ({} KiB)", layer.bytes() >> 10));
            let progress = self.progress.clone();
            let count = move |chunk: &bytes::Bytes| {
                progress.done_bytes.fetch_add(chunk.len() as u64, Relaxed);
            };
            Ok(source.read_layer(layer).await?.inspect_ok(count).boxed())
        };
        let (path, found) = tools.convert(team, Kind::Layer, tar, self.scratch).await?;
        layer.diff_id.expect(&found).context("unpacked, it is not what the config lists")?;
        let file = tools.cache.put(team, &key_of(layer), &path).await?;
        tools.cache.changed.notify_one();
        Ok(file)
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
fn defaults_of(Image { settings, .. }: &Image) -> Defaults {
    let variables = settings.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let workdir = settings.working_dir.as_deref().filter(|folder| !folder.is_empty());
    Defaults {
        user: settings.user.clone().unwrap_or_default(),
        workdir: workdir.map(|folder| format!("/{}", folder.trim_start_matches('/'))),
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
    }
}
