//! What a build starts from: another template's layers, or an image as one layer.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sandboxd_artifacts::{Name, Need};
use sandboxd_oci::{AddressCheck, Image, Kind, Repository, Source, unpack};
use tokio_util::io::ReaderStream;

use super::Build;
use crate::plan::Parent;
use crate::work::Work;

const PROVISION: &str = concat!(include_str!("../account.sh"), include_str!("../provision.sh"));

impl Build<'_> {
    pub(super) async fn start_from(&mut self, parent: &Parent) -> Result<()> {
        let source = match parent {
            Parent::Template(name) => {
                self.log.say(&format!("[base] FROM TEMPLATE {}", name.id()));
                return self.inherit(name).await;
            }
            Parent::Image(name, credentials) => {
                self.log.say(&format!("[base] FROM {name}"));
                let repository = Repository::new(
                    name,
                    credentials.clone(),
                    &self.tools.settings.mirrors,
                    self.address_check()?,
                );
                Source::Registry(repository.with_context(|| format!("pulling {name}"))?.into())
            }
            Parent::Archive(hash) => {
                self.log.say("[base] FROM an uploaded archive");
                let (file, folder) = (
                    tokio::fs::File::open(self.upload(hash).await?.path).await?,
                    self.scratch.new_folder()?,
                );
                let chunks = ReaderStream::with_capacity(file, 256 << 10).err_into().boxed();
                unpack(Kind::Plain, chunks, &folder, &mut self.room()?)
                    .await
                    .context("reading the archive")?;
                Source::Folder(folder)
            }
        };
        self.pull(source).await.with_context(|| match parent {
            Parent::Image(name, _) => format!("pulling {name}"),
            _ => "reading the archive".into(),
        })?;

        let provision = Work::as_root(PROVISION, self.scope.workdir.clone().unwrap_or("/".into()));
        self.work("[base] Adding the account `user` and the usual tools", provision).await.map_err(
            |error| match format!("{error:#}").contains("starting '/bin/sh'") {
                true => error
                    .context("the image has no shell that runs at /bin/sh, and sandboxes need one"),
                false => error.context("preparing the image"),
            },
        )
    }

    async fn inherit(&mut self, name: &Name) -> Result<()> {
        let Some(loaded) = self.tools.templates.find(&self.build.team, name).await? else {
            if self.tools.artifacts.find_snapshot(&self.build.team, name).await?.is_some() {
                bail!(
                    "'{}' is a snapshot, and a build starts only from a template or an image",
                    name.id()
                );
            }
            return Err(name.missing().into());
        };
        let parent = &self
            .tools
            .artifacts
            .replication
            .open_template(&loaded.template.id(), Need::Whole)
            .await?;
        (self.layers, self.last_result, self.recipe) =
            (parent.layer_paths(), parent.id(), parent.manifest.recipe.clone());
        self.scope.inherit(parent.manifest.defaults.clone());
        self.parent = Some(parent.clone());
        Ok(())
    }

    /// The registry is asked each time, since a tag moves and a right to pull can end.
    async fn pull(&mut self, source: Source) -> Result<()> {
        let image = Image::open(source).await?;
        let key = format!("image {}", image.files_id());
        let layer = match self.cached(&key).await? {
            Some(layer) => layer,
            None => {
                let tree = self.scratch.new_folder()?;
                image.unpack(&tree, self.room()?, |line| self.log.output(line)).await?;
                self.pack(&key, tree).await?
            }
        };
        (self.layers, self.last_result) = (vec![layer.path], layer.id);
        let variables = image.settings.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        self.scope.env = variables.map(|(name, value)| (name.into(), value.into())).collect();
        self.scope.user = image.settings.user.filter(|user| !user.is_empty());
        self.scope.workdir = image
            .settings
            .working_dir
            .filter(|folder| !folder.is_empty())
            .map(|folder| format!("/{}", folder.trim_start_matches('/')));
        Ok(())
    }

    /// A pull may reach only the addresses that a sandbox may.
    fn address_check(&self) -> Result<AddressCheck> {
        let address_filter = Arc::new(self.tools.templates.launcher.egress.address_filter()?);
        Ok(Arc::new(move |address| {
            let address_filter = address_filter.clone();
            async move { matches!(address, IpAddr::V4(address) if address_filter.admits(address).await) }
                .boxed()
        }))
    }
}
