//! What a build starts from: another template's layers, those of a snapshot's template and one
//! more, or an image's layers.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_admission::Size;
use sandboxd_artifacts::{Name, Need, OpenSnapshot};
use sandboxd_oci::{Settings, Source};
use sandboxd_snapshot::{Defaults, Shape};
use sandboxd_templates::ImageFiles;
use tokio_util::io::ReaderStream;

use super::Build;
use crate::base::{Base, BaseFiles};
use crate::cache::CachedFile;
use crate::images::{Pull, defaults_of};
use crate::scope::{USUAL_USER, assignments};
use crate::vm::start_snapshot;
use crate::work::Work;

const PROVISION: &str = concat!(
    include_str!("../account.sh"),
    include_str!("../packages.sh"),
    include_str!("../provision.sh")
);

impl Build<'_> {
    pub(super) async fn start_from(&mut self, base: &Base) -> Result<()> {
        let files = self.load(base).await?;
        self.adopt(files).await
    }

    /// Goes on from these files, and prepares them if they are an image's.
    pub(super) async fn adopt(&mut self, files: BaseFiles) -> Result<()> {
        let Defaults { user, workdir, env } = defaults_of(&files.settings);
        (self.layers, self.last_result) = (files.layers, files.id);
        (self.scope.env, self.scope.workdir) = (env, workdir);
        self.scope.user = Some(user).filter(|user| !user.is_empty());
        if let Some(recipe) = files.recipe {
            (self.scope.build_env, self.recipe) = (recipe.env.clone(), recipe);
            return Ok(());
        }

        self.is_image = true;
        let provision = Work::as_root(PROVISION, self.scope.workdir.clone().unwrap_or("/".into()));
        self.work("[base] Adding the account `user` and the usual tools", provision).await.map_err(
            |error| match format!("{error:#}").contains("starting '/bin/sh'") {
                true => error
                    .context("the image has no shell that runs at /bin/sh, and sandboxes need one"),
                false => error.context("preparing the image"),
            },
        )
    }

    pub(super) async fn load(&mut self, base: &Base) -> Result<BaseFiles> {
        let (tools, team, log) = (self.tools, &self.build.team, self.log);
        let (progress, say) = (&Arc::default(), &|line: &str| log.output(line));
        let pull = Pull { tools, team, scratch: &self.scratch, progress, say };
        match base {
            Base::Template(name) => {
                log.say(&format!("[base] FROM TEMPLATE {}", name.id()));
                match tools.templates.find(team, name).await? {
                    Some(loaded) => self.load_template(&loaded.template.id()).await,
                    None => self.load_snapshot(name).await,
                }
            }
            Base::Image(name, login) => {
                log.say(&format!("[base] FROM {name}"));
                let pulled =
                    async { load_image(&pull, pull.registry(name, login.clone()).await?).await };
                Box::pin(pulled).await.with_context(|| format!("pulling {name}"))
            }
            Base::Archive(hash) => {
                log.say("[base] FROM an uploaded archive");
                let unpacked = async { load_image(&pull, self.unpack_archive(hash).await?).await };
                Box::pin(unpacked).await.context("reading the archive")
            }
        }
    }

    async fn load_template(&mut self, id: &str) -> Result<BaseFiles> {
        let template = self.tools.artifacts.replication.open_template(id, Need::Whole).await?;
        self.parents.push(template.clone());
        let Defaults { user, workdir, env } = template.manifest.defaults.clone();
        let settings = Settings {
            env: Some(assignments(&env)),
            // Steps that name no user have a default of their own.
            user: Some(user).filter(|user| user != USUAL_USER),
            working_dir: workdir,
            ..Settings::default()
        };
        let recipe = Some(template.manifest.recipe.clone());
        Ok(BaseFiles { layers: template.layer_paths(), id: template.id(), settings, recipe })
    }

    /// It takes the snapshot's files and variables, but not its processes.
    async fn load_snapshot(&mut self, name: &Name) -> Result<BaseFiles> {
        let (tools, team) = (self.tools, &self.build.team);
        let (named, snapshot) =
            tools.artifacts.open_named_snapshot(team, name, Need::Whole).await?;
        let mut files = self.load_template(&snapshot.template.id()).await?;
        files.settings.env.get_or_insert_default().extend(assignments(&named.env));
        self.check_layer_count(files.layers.len() + 1)?;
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
        files.layers.push(layer.path);
        Ok(BaseFiles { id: layer.id, ..files })
    }

    /// Its guest counts against the team's quotas, in the snapshot's own size.
    async fn pack_snapshot(&self, key: &str, snapshot: OpenSnapshot) -> Result<CachedFile> {
        let Shape { cpus, memory_mib, .. } = snapshot.template.manifest.shape;
        let _reservation =
            self.tools.admission.reserve(&self.build.team, Size { cpus, memory_mib }).await?;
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

async fn load_image(pull: &Pull<'_>, source: Source) -> Result<BaseFiles> {
    let image = pull.describe(&source).await?;
    let ImageFiles { layers, id, .. } = pull.files(&image, async { Ok(source) }).await?;
    Ok(BaseFiles { layers, id, settings: image.settings, recipe: None })
}
