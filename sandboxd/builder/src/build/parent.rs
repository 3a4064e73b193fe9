//! What a build starts from: another template's layers, those of a snapshot's template and one
//! more, or an image as one layer.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sandboxd_admission::Size;
use sandboxd_artifacts::{Name, Need, OpenSnapshot};
use sandboxd_oci::{AddressCheck, Image, Kind, Repository, Source, unpack};
use sandboxd_snapshot::Shape;
use tokio_util::io::ReaderStream;

use super::Build;
use crate::plan::Parent;
use crate::vm::{export, start_snapshot};
use crate::work::Work;

const PROVISION: &str = concat!(
    include_str!("../account.sh"),
    include_str!("../packages.sh"),
    include_str!("../provision.sh")
);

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
        match self.tools.templates.find(&self.build.team, name).await? {
            Some(loaded) => self.inherit_template(&loaded.template.id()).await,
            None => self.inherit_snapshot(name).await,
        }
    }

    async fn inherit_template(&mut self, id: &str) -> Result<()> {
        let parent = self.tools.artifacts.replication.open_template(id, Need::Whole).await?;
        (self.layers, self.last_result, self.recipe) =
            (parent.layer_paths(), parent.id(), parent.manifest.recipe.clone());
        self.scope.inherit(parent.manifest.defaults.clone());
        self.scope.build_env = self.recipe.env.clone();
        self.parent = Some(parent);
        Ok(())
    }

    /// It takes the snapshot's files and variables, but not its processes.
    async fn inherit_snapshot(&mut self, name: &Name) -> Result<()> {
        let (tools, team) = (self.tools, &self.build.team);
        let (named, snapshot) =
            tools.artifacts.open_named_snapshot(team, name, Need::Whole).await?;
        self.inherit_template(&snapshot.template.id()).await?;
        self.scope.env.extend(named.env);
        self.check_layer_count()?;
        let key = format!("snapshot {}", snapshot.id());
        let layer = match self.cached(&key).await? {
            Some(layer) => layer,
            None => {
                self.log
                    .say("[base] Packing the snapshot's files, without those of container engines");
                let tree = self.scratch.new_folder()?;
                let exported = Box::pin(self.export_snapshot(snapshot, &tree)).await;
                exported.with_context(|| format!("reading the snapshot {}", name.id()))?;
                self.pack(&key, tree).await?
            }
        };
        self.layers.push(layer.path);
        self.last_result = layer.id;
        Ok(())
    }

    /// Its guest counts against the team's quotas, in the snapshot's own size.
    async fn export_snapshot(&mut self, snapshot: OpenSnapshot, tree: &Path) -> Result<()> {
        let Shape { cpus, memory_mib, .. } = snapshot.template.manifest.shape;
        let _reservation =
            self.tools.admission.reserve(&self.build.team, Size { cpus, memory_mib })?;
        let machine = start_snapshot(&self.tools.templates.launcher, snapshot, self.log).await?;
        let export = Box::pin(export(&machine, tree, self.room()?));
        self.claim.follow(machine.vm.jailed.folder(), export).await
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
