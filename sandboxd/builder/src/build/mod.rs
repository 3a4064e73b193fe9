//! One build. It boots a VM only when it comes to a step that isn't cached.

mod base;
mod dockerfile;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guest_image::digest;
use pmem_base::{Growth, create_disk};
use sandboxd_admission::{Reservation, Size, StorageClaim};
use sandboxd_converter::Kind;
use sandboxd_machine::{Machine, Script};
use sandboxd_snapshot::{Defaults, Manifest, Recipe, Shape, Snapshot, Template};
use sandboxd_store::BuildRecord;
use sandboxd_templates::fingerprint;
use tokio::task::spawn_blocking;

use crate::cache::{CachedFile, Scratch, upload_key};
use crate::dockerfile::Commands;
use crate::log::Log;
use crate::plan::{Parent, Plan};
use crate::scope::Scope;
use crate::tools::BuildTools;
use crate::vm::{BuildVm, export};
use crate::work::Work;

/// As on E2B.
const USUAL_READY: &str = "sleep 20";
/// It leaves the user's own files alone, since a file whose owner is set is copied to the new layer.
const GIVE_HOME_TO_USER: &str = "find /home/user ! -user user -exec chown -h user: {} + || true";
const INSTALL_SYSTEMD: &str =
    concat!(include_str!("../packages.sh"), include_str!("../systemd.sh"));

pub struct Build<'a> {
    tools: &'a BuildTools,
    build: &'a BuildRecord,
    log: &'a Log,
    scope: Scope,
    recipe: Recipe,
    layers: Vec<PathBuf>,
    /// Keeps their layers from being removed.
    parents: Vec<Arc<Template>>,
    /// A Dockerfile's, which apply unless the plan has its own.
    commands: Commands,
    /// The id of the last result. Each key of the cache includes it, so a step that runs anew
    /// outdates all steps after it.
    last_result: String,
    /// Whether its parent is an image.
    is_image: bool,
    is_forced: bool,
    /// By their sizes in MiB.
    empty_disks: HashMap<u32, CachedFile>,
    /// What the steps so far have written.
    disk: Option<Arc<Snapshot>>,
    vm: Option<BuildVm>,
    reservation: Option<Reservation>,
    /// For its VM's disk.
    claim: StorageClaim,
    scratch: Scratch,
}

impl<'a> Build<'a> {
    /// Returns the template and its fingerprint.
    pub async fn run(
        tools: &'a BuildTools,
        build: &'a BuildRecord,
        plan: &Plan,
        log: &'a Log,
    ) -> Result<(Arc<Template>, String)> {
        let started = Instant::now();
        let mut builder = Self {
            tools,
            build,
            log,
            scope: Scope { docker_defaults: plan.docker_defaults, ..Scope::default() },
            recipe: Recipe::default(),
            layers: Vec::new(),
            parents: Vec::new(),
            commands: Commands::default(),
            last_result: String::new(),
            is_image: false,
            is_forced: plan.force,
            empty_disks: HashMap::new(),
            disk: None,
            vm: None,
            reservation: None,
            claim: tools.admission.claim_storage(&build.team),
            scratch: tools.cache.scratch()?,
        };
        match &plan.parent {
            Parent::Files(base) => Box::pin(builder.start_from(base)).await?,
            Parent::Dockerfile(file) => Box::pin(builder.start_from_dockerfile(file)).await?,
        }
        if plan.systemd == Some(true) && !builder.recipe.systemd {
            let install = Work::as_root(INSTALL_SYSTEMD, String::new());
            builder.work("[base] Adding systemd", install).await.context("adding systemd")?;
        }
        builder.recipe.systemd = plan.systemd.unwrap_or(builder.recipe.systemd);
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

    async fn work(&mut self, title: &str, work: Work) -> Result<()> {
        let (team, log, disk_id) =
            (&self.build.team, self.log, self.empty_disk(self.build.disk_mib).await?.id.clone());
        let key = format!(
            "step {}",
            digest(&[self.last_result.as_bytes(), disk_id.as_bytes(), &serde_json::to_vec(&work)?])
        );
        if let Some(snapshot) = self.cached_disk(&key).await? {
            log.say(&format!("CACHED {title}"));
            (self.last_result, self.disk) = (snapshot.id.clone(), Some(snapshot));
            return Ok(());
        }

        log.say(title);
        let vm = self.vm().await?;
        let upload = match &work {
            Work::Copy { upload: Some(hash), .. } => Some(self.upload(hash).await?.path),
            _ => None,
        };
        let disk_before = vm.disk_bytes();
        self.claim.follow(vm.folder(), Box::pin(run_step(&vm, &work, upload, log))).await?;
        let snapshot = self.save_disk(&vm, self.disk.clone(), disk_before).await?;
        self.tools.store.cache(team, &key, &snapshot.id, snapshot.own_disk_bytes()?).await?;
        (self.last_result, self.disk, self.vm) = (snapshot.id.clone(), Some(snapshot), Some(vm));
        Ok(())
    }

    async fn cached_disk(&self, key: &str) -> Result<Option<Arc<Snapshot>>> {
        let snapshot_store = self.tools.artifacts.local.snapshots.of(&self.build.team).await?;
        let id = self.tools.store.cached(&self.build.team, key).await?;
        Ok(id.filter(|_| !self.is_forced).and_then(|id| snapshot_store.get(&id)))
    }

    /// `parent` is the disk that the VM booted from or saved last, when its own had `bytes_before`.
    async fn save_disk(
        &self,
        vm: &BuildVm,
        parent: Option<Arc<Snapshot>>,
        bytes_before: u64,
    ) -> Result<Arc<Snapshot>> {
        let (tools, team) = (self.tools, &self.build.team);
        let turn = async {
            tools.admission.turn_to_save(team, vm.disk_bytes().saturating_sub(bytes_before)).await
        };
        let snapshot_store = tools.artifacts.local.snapshots.of(team).await?;
        vm.save_disk(snapshot_store, parent, turn).await.context("saving the step")
    }

    async fn finish(&mut self, plan: &Plan) -> Result<(Arc<Template>, String)> {
        if self.disk.is_some() && plan.gives_home_to_user && !plan.steps.is_empty() {
            let give = Work::as_root(GIVE_HOME_TO_USER, String::new());
            self.work("[finalize] Giving /home/user to `user`", give).await?;
        }
        if self.disk.is_some() {
            self.add_layer().await.context("packing the files")?;
        }
        self.check_layer_count(self.layers.len())?;
        let Commands { start, ready } = std::mem::take(&mut self.commands);
        if let Some(start) = plan.start.clone().or(start) {
            let Defaults { user, workdir, .. } = self.scope.for_steps();
            self.recipe = Recipe {
                user: Some(user),
                workdir,
                start: Some(start),
                ready: Some(USUAL_READY.into()),
                systemd: self.recipe.systemd,
                ..Recipe::default()
            };
        }
        if self.recipe.systemd {
            self.tools.templates.launcher.require_vms("systemd")?;
        }
        self.recipe.env = self.scope.build_env.clone();
        self.recipe.ready = plan.ready.clone().or(ready).or(self.recipe.ready.take());
        let (tools, log, manifest) = (self.tools, self.log, self.manifest());
        let fingerprint = fingerprint(&self.last_result, &manifest);
        let folder = tools
            .store
            .folder_like(&self.build.team, &fingerprint)
            .await?
            .filter(|_| !self.is_forced);
        if let Some(template) =
            folder.and_then(|folder| tools.artifacts.local.templates.open(&folder).ok())
        {
            log.say("CACHED [finalize] Saving the running guest");
            return Ok((template, fingerprint));
        }
        match &self.recipe.start {
            Some(start) => log.say(&format!(
                "[finalize] Starting `{start}`, and saving the guest once it is ready"
            )),
            None => log.say("[finalize] Saving the running guest"),
        }
        self.reserve().await?;
        Ok((
            tools
                .templates
                .capture(Some(&self.build.team), manifest, self.layers.clone(), &|line| {
                    log.output(line)
                })
                .await?,
            fingerprint,
        ))
    }

    async fn add_layer(&mut self) -> Result<()> {
        let key = format!("layer {}", self.last_result);
        let layer = match self.cached(&key).await? {
            Some(layer) => layer,
            None => {
                self.log.say("[finalize] Packing the files");
                let vm = self.vm().await?;
                self.pack(&key, vm.machine()).await?
            }
        };
        self.layers.push(layer.path);
        self.last_result = layer.id;
        Ok(())
    }

    /// Takes the build's VM, and boots one if there is none.
    async fn vm(&mut self) -> Result<BuildVm> {
        if let Some(vm) = self.vm.take() {
            return Ok(vm);
        }
        self.check_layer_count(self.layers.len() + 1)?;
        self.reserve().await?;
        let usual =
            BuildVm::manifest(&self.tools.templates, self.manifest().shape, self.layers.len());
        let manifest = Manifest { is_for_build: true, is_image: self.is_image, ..usual };
        self.boot(manifest, self.layers.clone(), self.disk.clone()).await
    }

    async fn boot(
        &mut self,
        manifest: Manifest,
        layers: Vec<PathBuf>,
        disk: Option<Arc<Snapshot>>,
    ) -> Result<BuildVm> {
        if let Some(disk) = disk.clone() {
            let checked = spawn_blocking(move || disk.check_disk()).await?;
            checked.context("a cached step is damaged; build without the cache")?;
        }
        let empty = self.empty_disk(manifest.shape.disk_mib).await?.path.clone();
        BuildVm::boot(self.tools, &self.build.team, manifest, layers, &empty, disk).await
    }

    fn check_layer_count(&self, count: usize) -> Result<()> {
        let most = self.tools.templates.launcher.max_layers();
        ensure!(count <= most, "a template has at most {most} layers, and this one needs {count}");
        Ok(())
    }

    /// Its VMs count as one sandbox of the team's.
    async fn reserve(&mut self) -> Result<()> {
        if self.reservation.is_none() {
            let size = Size { cpus: self.build.cpus, memory_mib: self.build.memory_mib };
            self.reservation = Some(self.tools.admission.reserve(&self.build.team, size).await?);
        }
        Ok(())
    }

    fn manifest(&self) -> Manifest {
        let shape = Shape {
            cpus: self.build.cpus,
            memory_mib: self.build.memory_mib,
            disk_mib: self.build.disk_mib,
        };
        self.tools.templates.launcher.manifest(
            shape,
            self.layers.len(),
            self.scope.for_sandboxes(),
            self.recipe.clone(),
        )
    }

    /// The empty disk. Cached steps are stored as differences from this very file.
    async fn empty_disk(&mut self, mib: u32) -> Result<&CachedFile> {
        if !self.empty_disks.contains_key(&mib) {
            // Each step's key has this file's id, so no container gets a disk that a VM has written.
            let has_vms = self.tools.templates.build_launcher.has_vms();
            let key = format!("{} {mib}", if has_vms { "disk" } else { "container disk" });
            let (cache, team) = (&self.tools.cache, &self.build.team);
            let file = match cache.get(team, &key, &self.scratch).await? {
                Some(file) => file,
                None => {
                    let (path, bytes) = (self.scratch.new_path(), u64::from(mib) << 20);
                    let create = move || create_disk(&path, bytes, Growth::Never).map(|()| path);
                    cache.put(team, &key, &spawn_blocking(create).await??).await?
                }
            };
            self.empty_disks.insert(mib, file);
        }
        Ok(&self.empty_disks[&mib])
    }

    async fn cached(&self, key: &str) -> Result<Option<CachedFile>> {
        Ok(self
            .tools
            .cache
            .get(&self.build.team, key, &self.scratch)
            .await?
            .filter(|_| !self.is_forced))
    }

    async fn upload(&self, hash: &str) -> Result<CachedFile> {
        let found =
            self.tools.cache.get(&self.build.team, &upload_key(hash), &self.scratch).await?;
        found.with_context(|| format!("the files with the hash {hash} were not uploaded"))
    }

    /// Makes a layer of what a guest has written.
    async fn pack(&self, key: &str, machine: &Machine) -> Result<CachedFile> {
        let (tools, team) = (self.tools, &self.build.team);
        let mut control = machine.control().await?;
        let convert =
            tools.convert(team, Kind::Overlay, export(machine, &mut control), &self.scratch);
        let (path, _) = machine.vm.watching(Box::pin(convert)).await?;
        machine.vm.is_running().await?;
        tools.cache.put(team, key, &path).await
    }
}

async fn run_step(vm: &BuildVm, work: &Work, upload: Option<PathBuf>, log: &Log) -> Result<()> {
    let on_line = |line: &str| log.output(line);
    match work {
        Work::Bash { defaults, text } => {
            let ran = vm.run(defaults, Script::bash(text), &on_line).await;
            ran.with_context(|| format!("failed to run command '{text}'"))
        }
        Work::Shell { defaults, text, argument } => {
            let shell = &["/bin/sh", "-c", text, "sh"];
            vm.run(defaults, Script { shell, ..Script::bash(argument) }, &on_line).await
        }
        Work::Copy { copy, .. } => match upload {
            Some(tar) => vm.copy(copy, tokio::fs::File::open(tar).await?).await,
            None => vm.copy(copy, tokio::io::empty()).await,
        },
    }
}
