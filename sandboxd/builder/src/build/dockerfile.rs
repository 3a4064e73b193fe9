//! A build that starts from a Dockerfile. Buildah's disk is the cache of its steps.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use guest_image::digest;
use parking_lot::Mutex;
use sandboxd_admission::Size;
use sandboxd_oci::{Digest, Image, Layer, Settings};
use sandboxd_snapshot::{Manifest, Shape, Snapshot};
use sandboxd_templates::check_memory;

use super::Build;
use crate::base::BaseFiles;
use crate::dockerfile::{Buildah, Built, Dockerfile, ImageStore, Missing, Output, add_markers};
use crate::images::Pull;
use crate::vm::BuildVm;
use crate::work::Work;

const MAX_IMAGES: usize = 32;
const EMPTY_TAR: [u8; 1024] = [0; 1024];
/// While Buildah commits a step, it has the step's files three times.
const DISK_FACTOR: u32 = 3;

/// What lasts from one run of Buildah to the next.
struct State<'a> {
    file: &'a Dockerfile,
    shape: Shape,
    images: ImageStore,
    /// Those of the images, in the order in which Buildah has asked for them.
    names: Vec<String>,
    disk_key: String,
    disk: Option<Arc<Snapshot>>,
}

impl State<'_> {
    fn marked_text(&self) -> Option<String> {
        let ids = self.images.files().map(|image| image.id.as_str());
        let mounted: Vec<_> = ids.chain(self.file.context.as_deref()).collect();
        add_markers(&self.file.text, &self.file.build_args, &mounted.join(" "))
    }
}

impl Build<'_> {
    pub(super) async fn start_from_dockerfile(&mut self, file: &Dockerfile) -> Result<()> {
        let (files, built) = Box::pin(self.build_image(file)).await?;
        for name in built.ignored_instructions() {
            self.log.say(&format!("{name} has no effect on a sandbox"));
        }
        self.log.begin("base");
        (self.commands, self.scope.docker_defaults) = (built.commands()?, true);
        self.adopt(files).await?;
        match self.scope.user.as_deref().map(Work::add_account).transpose()?.flatten() {
            Some(work) => self.work("[base] Adding USER's account, if it is missing", work).await,
            None => Ok(()),
        }
    }

    async fn build_image(&mut self, file: &Dockerfile) -> Result<(BaseFiles, Built)> {
        let mut state = self.open_state(file).await?;
        let Shape { cpus, memory_mib, .. } = state.shape;
        let _reservation =
            self.tools.admission.reserve(&self.build.team, Size { cpus, memory_mib }).await?;
        // Knowing the names ahead only saves runs of Buildah.
        let inputs = serde_json::to_vec(&(&file.text, &file.build_args, &file.target))?;
        let names_key = format!("images of {} {}", self.build.name, digest(&[&inputs]));
        let names = match self.cached(&names_key).await? {
            Some(list) => serde_json::from_slice(&tokio::fs::read(list.path).await?)?,
            None => Vec::from_iter(file.first_image()),
        };
        for name in names {
            self.add_image(&mut state, &name).await?;
        }

        let vm = loop {
            let vm = self.boot_buildah(&state).await?;
            let Some((missing, error)) = Box::pin(self.run_buildah(&vm, &mut state)).await? else {
                break vm;
            };
            drop(vm);
            self.supply(&mut state, missing, error).await?;
        };
        let list = self.scratch.new_path();
        tokio::fs::write(&list, serde_json::to_vec(&state.names)?).await?;
        self.tools.cache.put(&self.build.team, &names_key, &list).await?;
        let mut claim = self.tools.admission.claim_storage(&self.build.team);
        let take = vm.machine().vm.watching(Box::pin(self.take_image(&vm, &state.images)));
        claim.follow(vm.folder(), Box::pin(take)).await
    }

    async fn open_state<'a>(&mut self, file: &'a Dockerfile) -> Result<State<'a>> {
        let (templates, own) = (&self.tools.templates, self.manifest().shape);
        let largest_mib = self.tools.settings.max_disk_mib.max(own.disk_mib);
        let shape = Shape {
            memory_mib: own.memory_mib.max(templates.default_shape().memory_mib),
            disk_mib: own.disk_mib.saturating_mul(DISK_FACTOR).min(largest_mib),
            ..own
        };
        // Each template has a disk of its own, so that no build can read or change another's steps.
        let empty = self.empty_disk(shape.disk_mib).await?.id.clone();
        let disk_key = format!("{} {empty} {}", guest_image::Buildah::cache_key(), self.build.name);
        // Buildah forgets no step, so a disk that has filled up is replaced.
        let has_room = |disk: &Arc<Snapshot>| {
            disk.unshared_bytes().is_ok_and(|bytes| bytes < shape.disk_bytes() / 2)
        };
        let disk = self.cached_disk(&disk_key).await?.filter(has_room);
        let images = ImageStore::new(!templates.build_launcher.has_vms());
        let mut state = State { file, shape, images, names: Vec::new(), disk_key, disk };
        if state.marked_text().is_none() && state.disk.take().is_some() {
            self.log
                .say("The cache is not used, since the Dockerfile has ONBUILD or unusual syntax");
        }
        Ok(state)
    }

    async fn add_image(&mut self, state: &mut State<'_>, name: &str) -> Result<()> {
        ensure!(state.names.len() < MAX_IMAGES, "a Dockerfile can use at most {MAX_IMAGES} images");
        state.names.push(name.into());
        let files = Box::pin(self.load(&state.file.base(name, &state.names[0])?)).await?;
        let has_triggers = files.settings.on_build.as_ref().is_some_and(|it| !it.is_empty());
        ensure!(
            !(has_triggers && state.file.is_context_partial),
            "{name} has ONBUILD instructions, which may need files that were not sent; build with \
             --whole-context"
        );
        // No marker can go before those instructions, so their image differs whenever anything does.
        let Dockerfile { text, context, build_args, .. } = state.file;
        let salt =
            has_triggers.then(|| serde_json::to_vec(&(text, context, build_args))).transpose()?;
        state.images.add(name, files, &digest(&[&salt.unwrap_or_default()]))
    }

    /// Gives Buildah the image that it has stopped at with this `error`.
    async fn supply(
        &mut self,
        state: &mut State<'_>,
        Missing { name, starts_stage }: Missing,
        error: String,
    ) -> Result<()> {
        if !state.images.has(&name) {
            return self.add_image(state, &name).await;
        }
        // A name such as `template:app:v1` is found only by the word that the Dockerfile has.
        match state
            .file
            .only_variable_image()
            .filter(|word| starts_stage && !state.images.has(word))
        {
            Some(word) if sandboxd_oci::full_name(&name).is_err() || name.contains("-archive:") => {
                state.images.add_alias(&word, &name);
                Ok(())
            }
            _ => bail!(
                "Buildah can't use {name} ({error}). Images must be for linux/amd64, and only one FROM \
                 can get an archive or a tagged template from a variable"
            ),
        }
    }

    async fn boot_buildah(&mut self, state: &State<'_>) -> Result<BuildVm> {
        let templates = &self.tools.templates;
        let mut layers = vec![templates.buildah(&self.tools.settings.buildah_source).await?];
        layers.extend(state.images.files().flat_map(|image| image.layers.clone()));
        let most = templates.build_launcher.max_layers();
        ensure!(
            layers.len() <= most,
            "a Dockerfile's images can have {} layers together",
            most - 1
        );
        if templates.build_launcher.has_vms() {
            let mut bytes = 0;
            for layer in &layers {
                bytes += tokio::fs::metadata(layer).await?.len();
            }
            check_memory(bytes, state.shape)?;
        }
        let buildah_images = Some(state.images.files().map(|image| image.layers.len()).collect());
        let manifest =
            Manifest { buildah_images, ..BuildVm::manifest(templates, state.shape, layers.len()) };
        self.boot(manifest, layers, state.disk.clone()).await
    }

    /// If Buildah stops at an image, this returns that, and Buildah's error.
    async fn run_buildah(
        &self,
        vm: &BuildVm,
        state: &mut State<'_>,
    ) -> Result<Option<(Missing, String)>> {
        let (tools, team, log) = (self.tools, &self.build.team, self.log);
        let context = match &state.file.context {
            Some(hash) => Some(self.upload(hash).await?.path),
            None => None,
        };
        log.begin(1);
        let (output, buildah, bytes_before) =
            (Mutex::new(Output::default()), Buildah(vm), vm.disk_bytes());
        let on_line = |line: &str| output.lock().take(line, |line| log.output(line));
        let text = state.marked_text().unwrap_or_else(|| state.file.text.clone());
        let build = buildah.build(state.file, &text, &state.images, context.as_deref(), &on_line);
        let error =
            tools.admission.claim_storage(team).follow(vm.folder(), Box::pin(build)).await?;
        let output = output.into_inner();
        // Even a build that has failed keeps the steps that it has finished.
        if output.has_run_steps(error.is_some()) {
            let disk = self.save_disk(vm, state.disk.clone(), bytes_before).await?;
            tools.store.cache(team, &state.disk_key, &disk.id, disk.unshared_bytes()?).await?;
            state.disk = Some(disk);
        }
        let Some(error) = error else { return Ok(None) };
        match output.missing(&error) {
            Some(missing) => Ok(Some((missing, error))),
            None if error.contains("unknown user") => bail!(
                "{error}; a Dockerfile must add its accounts itself, and `user` is added only after it"
            ),
            None => bail!(error),
        }
    }

    /// Converts the layers that the Dockerfile has added, as a pull would.
    async fn take_image(&self, vm: &BuildVm, images: &ImageStore) -> Result<(BaseFiles, Built)> {
        let (tools, team, buildah) = (self.tools, &self.build.team, Buildah(vm));
        let (progress, say) = (&Arc::default(), &|line: &str| self.log.output(line));
        let pull = Pull { tools, team, scratch: &self.scratch, progress, say };
        let built = buildah.built().await?;
        self.check_layer_count(built.diff_ids().len())?;
        let (base, own) = images.split(built.diff_ids());
        // A step that changes no file needs no layer.
        let empty = Digest::of(&EMPTY_TAR);
        let layers = own.iter().filter(|it| **it != empty).cloned().map(Layer::of_diff_id);
        let image = Image { digest: None, layers: layers.collect(), settings: Settings::default() };
        let mut known = built.diff_ids()[..built.diff_ids().len() - own.len()].to_vec();
        for layer in &image.layers {
            known.extend(pull.has(layer).await?.then(|| layer.diff_id.clone()));
        }
        let own = pull.files(&image, buildah.export(&built, known, say)).await;
        let mut files = built.files(base, own.context("taking the image from Buildah")?);
        ensure!(!files.layers.is_empty(), "the Dockerfile makes an image with no files");
        self.copy_repeated(&mut files.layers).await?;
        Ok((files, built))
    }

    /// A step can make the very layer that its parent has, and overlayfs takes no file twice.
    async fn copy_repeated(&self, layers: &mut [PathBuf]) -> Result<()> {
        let mut seen = HashSet::new();
        for layer in layers {
            let file = tokio::fs::metadata(&layer).await?;
            if !seen.insert((file.dev(), file.ino())) {
                self.tools.admission.check_storage(&self.build.team, file.len())?;
                let original = std::mem::replace(layer, self.scratch.new_path());
                tokio::fs::copy(original, layer).await?;
            }
        }
        Ok(())
    }
}
