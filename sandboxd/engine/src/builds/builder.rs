//! One build. It boots a VM only when it comes to a step that isn't cached.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guest_image::digest;
use sandboxd_oci::Room;
use sandboxd_snapshot::{Defaults, Isolation, Manifest, Recipe, Shape, Snapshot, Template};
use sandboxd_store::{BuildRecord, now};
use tokio::task::spawn_blocking;

use super::Plan;
use super::cache::{CachedFile, Scratch, upload_key};
use super::log::Log;
use super::scope::Scope;
use super::work::Work;
use super::workbench::Workbench;
use crate::Engine;
use crate::admission::Reservation;
use crate::guest::Script;
use crate::templates::fingerprint;

/// Each is a PCI device, of which a guest has 31.
const MAX_LAYERS: usize = 16;
/// As on E2B.
const USUAL_READY: &str = "sleep 20";

pub struct Builder<'a> {
    pub engine: &'a Arc<Engine>,
    pub build: &'a BuildRecord,
    pub log: &'a Log,
    pub scope: Scope,
    pub recipe: Recipe,
    pub layers: Vec<PathBuf>,
    /// Keeps its layers from being removed.
    pub parent: Option<Arc<Template>>,
    /// The id of the last result. Each key starts with it, so a step that runs anew outdates all
    /// after it.
    pub lineage: String,
    is_forced: bool,
    empty_disk: Option<CachedFile>,
    /// What the steps so far have written.
    disk: Option<Arc<Snapshot>>,
    workbench: Option<Workbench>,
    reservation: Option<Reservation>,
    pub scratch: Scratch,
}

impl<'a> Builder<'a> {
    /// Returns the template and its fingerprint.
    pub async fn build(
        engine: &'a Arc<Engine>,
        build: &'a BuildRecord,
        plan: &Plan,
        log: &'a Log,
    ) -> Result<(Arc<Template>, String)> {
        let started = Instant::now();
        let mut builder = Self {
            engine,
            build,
            log,
            scope: Scope { docker_defaults: plan.docker_defaults, ..Scope::default() },
            recipe: Recipe::default(),
            layers: Vec::new(),
            parent: None,
            lineage: String::new(),
            is_forced: plan.force,
            empty_disk: None,
            disk: None,
            workbench: None,
            reservation: None,
            scratch: engine.builds.files.scratch()?,
        };
        builder.start_from(&plan.parent).await?;
        for (index, (step, is_forced)) in plan.steps.iter().enumerate() {
            log.begin(index + 1);
            builder.is_forced |= is_forced;
            let title = format!("[{}/{}] {step}", index + 1, plan.steps.len());
            match Work::of(step, &mut builder.scope) {
                Ok(Some(work)) => builder.work(&title, work).await?,
                other => {
                    log.say(&title);
                    other?;
                }
            }
        }
        log.begin("finalize");
        let built = builder.finish(plan).await?;
        log.say(&format!("Built {} in {:.1?}", build.name, started.elapsed()));
        Ok(built)
    }

    pub(super) async fn work(&mut self, title: &str, work: Work) -> Result<()> {
        let (team, log, disk_id) =
            (&self.build.team, self.log, self.empty_disk().await?.id.clone());
        let key = format!(
            "step {}",
            digest(&[self.lineage.as_bytes(), disk_id.as_bytes(), &serde_json::to_vec(&work)?])
        );
        let snapshot_store = self.engine.snapshot_stores.of(team)?;
        let found = self
            .engine
            .store
            .cached(team, &key)
            .await?
            .filter(|_| !self.is_forced)
            .and_then(|id| snapshot_store.get(&id));
        if let Some(snapshot) = found {
            log.say(&format!("CACHED {title}"));
            (self.lineage, self.disk) = (snapshot.id.clone(), Some(snapshot));
            return Ok(());
        }

        log.say(title);
        let (workbench, say) = (self.workbench().await?, |line: &str| log.output(line));
        match &work {
            Work::Bash { defaults, text } => workbench
                .run(defaults, Script::bash(text), &say)
                .await
                .with_context(|| format!("failed to run command '{text}'"))?,
            Work::Shell { defaults, text, argument } => {
                workbench
                    .run(
                        defaults,
                        Script { shell: &["/bin/sh", "-c", text, "sh"], ..Script::bash(argument) },
                        &say,
                    )
                    .await?
            }
            Work::Copy { copy, upload: None } => workbench.copy(copy, None).await?,
            Work::Copy { copy, upload: Some(hash) } => {
                workbench.copy(copy, Some(&self.upload(hash).await?.path)).await?
            }
        }
        self.engine.admission.check_disk()?;
        let snapshot = workbench
            .save_disk(snapshot_store, self.disk.clone())
            .await
            .context("saving the step")?;
        self.engine.store.cache(team, &key, &snapshot.id, snapshot.own_disk_bytes()?).await?;
        (self.lineage, self.disk, self.workbench) =
            (snapshot.id.clone(), Some(snapshot), Some(workbench));
        Ok(())
    }

    async fn finish(&mut self, plan: &Plan) -> Result<(Arc<Template>, String)> {
        if self.disk.is_some() {
            self.add_layer().await.context("packing the files")?;
        }
        if plan.start.is_some() {
            let Defaults { user, workdir, .. } = self.scope.for_steps();
            self.recipe = Recipe {
                user: Some(user),
                workdir,
                start: plan.start.clone(),
                ready: Some(USUAL_READY.into()),
                warm_up: None,
            };
        }
        self.recipe.ready = plan.ready.clone().or(self.recipe.ready.take());
        let (engine, log, manifest) = (self.engine, self.log, self.manifest());
        let fingerprint = fingerprint(&self.lineage, &manifest)?;
        let folder = engine
            .store
            .folder_like(&self.build.team, &fingerprint)
            .await?
            .filter(|_| !self.is_forced);
        if let Some(template) = folder.and_then(|folder| engine.library.open(&folder).ok()) {
            log.say("CACHED [finalize] Saving the running guest");
            return Ok((template, fingerprint));
        }
        match &self.recipe.start {
            Some(start) => log.say(&format!(
                "[finalize] Starting `{start}`, and saving the guest once it is ready"
            )),
            None => log.say("[finalize] Saving the running guest"),
        }
        self.reserve()?;
        Ok((
            engine.bake(manifest, self.layers.clone(), &|line| log.output(line)).await?,
            fingerprint,
        ))
    }

    async fn add_layer(&mut self) -> Result<()> {
        let key = format!("layer {}", self.lineage);
        let layer = match self.cached(&key).await? {
            Some(layer) => layer,
            None => {
                self.log.say("[finalize] Packing the files");
                let tree = self.scratch.new_folder()?;
                self.workbench().await?.export(&tree, self.room()?).await?;
                self.pack(&key, tree).await?
            }
        };
        self.layers.push(layer.path);
        self.lineage = layer.id;
        Ok(())
    }

    /// The one that is running, or a new one.
    async fn workbench(&mut self) -> Result<Workbench> {
        if let Some(workbench) = self.workbench.take() {
            return Ok(workbench);
        }
        ensure!(
            self.layers.len() < MAX_LAYERS,
            "a template has at most {MAX_LAYERS} layers, and its parent has them all"
        );
        self.reserve()?;
        if let Some(disk) = self.disk.clone() {
            let checked = spawn_blocking(move || disk.check_disk()).await?;
            checked.context("a cached step is damaged; build without the cache")?;
        }
        let empty = self.empty_disk().await?.path.clone();
        let manifest = Manifest { defaults: Scope::default().for_sandboxes(), ..self.manifest() };
        Workbench::boot(self.engine, manifest, self.layers.clone(), &empty, self.disk.clone()).await
    }

    /// Its VMs count as one sandbox of the team's.
    fn reserve(&mut self) -> Result<()> {
        if self.reservation.is_none() {
            self.reservation =
                Some(self.engine.admission.reserve(&self.build.team, self.build.memory_mib)?);
        }
        Ok(())
    }

    fn manifest(&self) -> Manifest {
        let shape = Shape {
            cpus: self.build.cpus,
            memory_mib: self.build.memory_mib,
            disk_mib: self.build.disk_mib,
        };
        self.engine.manifest(
            shape,
            self.layers.len(),
            self.scope.for_sandboxes(),
            self.recipe.clone(),
        )
    }

    /// Steps are stored as differences from this very file.
    async fn empty_disk(&mut self) -> Result<&CachedFile> {
        // Each step's key has this file's id, so no container gets a disk that a VM has written.
        let isolation = self.engine.build_cloner().runtime.hypervisor().isolation();
        let kind = if isolation == Isolation::Vm { "disk" } else { "container disk" };
        let (team, key) = (&self.build.team, format!("{kind} {}", self.build.disk_mib));
        if self.empty_disk.is_none() {
            self.empty_disk = self.engine.cached_file(team, &key, &self.scratch).await?;
        }
        if self.empty_disk.is_none() {
            let (path, bytes) = (self.scratch.new_path(), self.manifest().shape.disk_bytes());
            let path = spawn_blocking(move || pmem_base::create_disk(&path, bytes).map(|()| path))
                .await??;
            self.empty_disk = Some(self.engine.cache_file(team, &key, &path).await?);
        }
        Ok(self.empty_disk.as_ref().expect("it was just set"))
    }

    pub(super) async fn cached(&self, key: &str) -> Result<Option<CachedFile>> {
        Ok(self
            .engine
            .cached_file(&self.build.team, key, &self.scratch)
            .await?
            .filter(|_| !self.is_forced))
    }

    pub(super) async fn upload(&self, hash: &str) -> Result<CachedFile> {
        let found =
            self.engine.cached_file(&self.build.team, &upload_key(hash), &self.scratch).await?;
        found.with_context(|| format!("the files with the hash {hash} were not uploaded"))
    }

    /// Makes the next layer of `tree`.
    pub(super) async fn pack(&self, key: &str, tree: PathBuf) -> Result<CachedFile> {
        self.engine.admission.check_disk()?;
        let (image, height, newest) =
            (self.scratch.new_path(), self.layers.len(), now().as_second().try_into()?);
        let image = spawn_blocking(move || {
            pmem_base::build_base(&tree, &image, newest, height).map(|()| image)
        })
        .await??;
        self.engine.cache_file(&self.build.team, key, &image).await
    }

    pub(super) fn room(&self) -> Result<Room> {
        let (settings, spare) =
            (&self.engine.settings.builds, self.engine.admission.spare_disk_bytes()?);
        // The tree and its layer lie side by side.
        let bytes = (u64::from(settings.max_unpacked_mib) << 20).min(spare.unwrap_or(0) / 2);
        Ok(Room { bytes, files: settings.max_files.into() })
    }
}
