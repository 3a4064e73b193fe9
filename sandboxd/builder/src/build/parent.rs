//! What a build starts from: another template's layers, those of a snapshot's template and one
//! more, or an image's layers.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_admission::Size;
use sandboxd_artifacts::{Name, Need, OpenSnapshot};
use sandboxd_oci::Source;
use sandboxd_snapshot::{Defaults, Shape};
use sandboxd_templates::ImageFiles;
use tokio_util::io::ReaderStream;

use super::Build;
use crate::cache::CachedFile;
use crate::images::Pull;
use crate::plan::Parent;
use crate::vm::start_snapshot;
use crate::work::Work;

const PROVISION: &str = concat!(
    include_str!("../account.sh"),
    include_str!("../packages.sh"),
    include_str!("../provision.sh")
);

impl Build<'_> {
    pub(super) async fn start_from(&mut self, parent: &Parent) -> Result<()> {
        let (tools, team, log) = (self.tools, &self.build.team, self.log);
        let (progress, say) = (&Arc::default(), &|line: &str| log.output(line));
        let pull = Pull { tools, team, scratch: &self.scratch, progress, say };
        let ImageFiles { layers, id, defaults: Defaults { user, workdir, env }, .. } = match parent
        {
            Parent::Template(name) => {
                log.say(&format!("[base] FROM TEMPLATE {}", name.id()));
                return self.inherit(name).await;
            }
            Parent::Image(name, login) => {
                log.say(&format!("[base] FROM {name}"));
                let pulled = async { pull.all_of(pull.registry(name, login.clone()).await?).await };
                Box::pin(pulled).await.with_context(|| format!("pulling {name}"))?
            }
            Parent::Archive(hash) => {
                log.say("[base] FROM an uploaded archive");
                let unpacked = async { pull.all_of(self.unpack_archive(hash).await?).await };
                Box::pin(unpacked).await.context("reading the archive")?
            }
        };
        (self.layers, self.last_result) = (layers, id);
        (self.scope.env, self.scope.workdir) = (env, workdir);
        self.scope.user = Some(user).filter(|user| !user.is_empty());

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
                let packed = Box::pin(self.pack_snapshot(&key, snapshot)).await;
                packed.with_context(|| format!("reading the snapshot {}", name.id()))?
            }
        };
        self.layers.push(layer.path);
        self.last_result = layer.id;
        Ok(())
    }

    /// Its guest counts against the team's quotas, in the snapshot's own size.
    async fn pack_snapshot(&self, key: &str, snapshot: OpenSnapshot) -> Result<CachedFile> {
        let Shape { cpus, memory_mib, .. } = snapshot.template.manifest.shape;
        let _reservation =
            self.tools.admission.reserve(&self.build.team, Size { cpus, memory_mib })?;
        let machine = start_snapshot(&self.tools.templates.launcher, snapshot, self.log).await?;
        let mut claim = self.tools.admission.claim_storage(&self.build.team);
        claim.follow(machine.vm.jailed.folder(), Box::pin(self.pack(key, &machine))).await
    }

    async fn unpack_archive(&self, hash: &str) -> Result<Source> {
        let file = tokio::fs::File::open(self.upload(hash).await?.path).await?;
        let (folder, room) = (self.scratch.new_folder()?, self.tools.room(&self.build.team)?);
        let tar = ReaderStream::with_capacity(file, 256 << 10).err_into().boxed();
        self.tools.converter.unpack(tar, &folder, room).await?;
        Ok(Source::Folder(folder))
    }
}
