//! Makes a template of its layers: boots it once, runs its start command, saves the guest, and
//! tries a clone.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use guest_image::{AGENT, Cache, Debian, Kernel, digest, link_or_copy, write_initramfs};
use sandboxd_common::{Error, Stopwatch};
use sandboxd_jail::{create_open_dir, inside};
use sandboxd_machine::{BOOT_TIMEOUT, Control, Machine, OnLine, run_start_command};
use sandboxd_runtime::{BootFiles, MachineSpec};
use sandboxd_snapshot::{Defaults, Isolation, Manifest, Template, WorkingSet, files};
use sandboxd_store::TeamId;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Templates;

/// Lets the guest finish the work that its start command left behind. Every clone would repeat it.
const IDLE_TIME: Duration = Duration::from_millis(500);

/// A digest that differs whenever anything that a capture freezes would differ. `files` identifies
/// the content of the layers.
pub fn fingerprint(files: &str, manifest: &Manifest) -> String {
    let manifest = serde_json::to_vec(manifest).expect("its keys are strings");
    digest(&[AGENT, Kernel::cache_key().as_bytes(), files.as_bytes(), &manifest])
}

impl Templates {
    /// Makes a template folder with all that a guest boots from, except its disk. The images of any
    /// datasets follow the `layers`.
    pub async fn draft(
        &self,
        manifest: Manifest,
        layers: Vec<PathBuf>,
    ) -> Result<Arc<Template>, Error> {
        let template = self.artifacts.local.templates.allocate(manifest);
        let (cache, debian) = (self.settings.cache.clone(), self.settings.debian.clone());
        let fill = move || fill_folder(&template, &layers, &cache, &debian).map(|()| template);
        Ok(spawn_blocking(fill).await??)
    }

    /// The folder is removed again unless a row refers to it before the result is dropped. What the
    /// guest writes must fit in the storage of the `team` that asks for it.
    pub async fn capture(
        &self,
        team: Option<&TeamId>,
        manifest: Manifest,
        layers: Vec<PathBuf>,
        on_line: OnLine<'_>,
    ) -> Result<Arc<Template>> {
        let template = self.draft(manifest, layers).await?;
        let began = Instant::now();
        let (machine, control, written) = self.boot(&template).await?;
        let recipe =
            Box::pin(self.follow_recipe(team, &machine, control, &template.manifest, on_line));
        let mut claim = team.map(|team| self.admission.claim_storage(team));
        match &mut claim {
            Some(claim) => claim.follow(machine.vm.jailed.folder(), recipe).await?,
            None => recipe.await?,
        }
        tracing::debug!(millis = (began.elapsed() - IDLE_TIME).as_millis(), "the guest is ready");
        let vm = &machine.vm;
        let save = async {
            vm.pause().await?;
            vm.save().await
        };
        timeout(BOOT_TIMEOUT, save).await.context("saving the guest")??;
        vm.jailed.kill();
        vm.jailed.exited().await;
        for name in written.0 {
            tokio::fs::rename(vm.jailed.folder().join(&name), template.folder.join(&name))
                .await
                .with_context(|| format!("moving {name} into {}", template.folder.display()))?;
        }
        drop(machine);

        let (runtime, saved) = (self.launcher.runtime.clone(), template.clone());
        // Sealing checks what the VMM wrote, so it comes before anything reads that.
        spawn_blocking(move || saved.seal().and_then(|()| runtime.adapt_state(&saved))).await??;
        let working_set = self.record_working_set(&template).await.context("trying a clone")?;
        let parent = self.artifacts.local.templates.folder.clone();
        let finish = move || {
            working_set.save(&template)?;
            template.seal()?;
            File::open(parent)?.sync_all()?;
            anyhow::Ok(template)
        };
        let template = spawn_blocking(finish).await??;
        self.artifacts.replication.register_template(&template).await?;
        Ok(template)
    }

    async fn boot(&self, template: &Arc<Template>) -> Result<(Machine, Control, BootFiles)> {
        let (slot, manifest) = (self.launcher.slots.take().await?, template.manifest.clone());
        let runtime = self.launcher.runtime.clone();
        let prepare = move || runtime.prepare_boot(&slot, &manifest).map(|files| (files, slot));
        let (written, slot) = spawn_blocking(prepare).await??;
        let machine = Machine::new(self.launcher.runtime.boot(slot, template).await?);
        let late =
            |_| anyhow!("the guest was not ready in {BOOT_TIMEOUT:?}{}", machine.vm.log_tail());
        let start = async {
            let mut control = machine.wait_for_agent().await?;
            if !template.manifest.is_image {
                machine.vm.map_layers(template).await?;
                machine.complete_root(&mut control, template).await?;
            }
            anyhow::Ok(control)
        };
        let control = timeout(BOOT_TIMEOUT, start).await.map_err(late)??;
        Ok((machine, control, written))
    }

    async fn follow_recipe(
        &self,
        team: Option<&TeamId>,
        machine: &Machine,
        mut control: Control,
        manifest: &Manifest,
        on_line: OnLine<'_>,
    ) -> Result<()> {
        let (recipe, usual) = (&manifest.recipe, manifest.defaults.clone());
        let defaults = match &recipe.user {
            Some(user) => Defaults { user: user.clone(), workdir: recipe.workdir.clone(), ..usual },
            None => usual,
        };
        let _egress = self.launcher.attach_for_build(team, machine).await?;
        let time_limit = self.settings.ready_timeout;
        let steps = async {
            let session = machine.session(&mut control, &defaults).await?;
            machine.vm.watching(run_start_command(&session, recipe, time_limit, on_line)).await?;
            // What is still dirty at the snapshot would be written to disk by every clone. Commands
            // stay frozen, so that none runs in a clone before its clock and its entropy are fresh.
            machine.vm.watching(control.quiesce(true)).await?;
            drop(control);
            if recipe.starts_processes() { Ok(()) } else { machine.wake().await }
        };
        timeout(time_limit + BOOT_TIMEOUT, steps)
            .await
            .context("the guest stopped answering")??;
        sleep(IDLE_TIME).await;
        Ok(())
    }

    async fn record_working_set(&self, template: &Arc<Template>) -> Result<WorkingSet> {
        let warm = async {
            let spec = MachineSpec::of(template.clone());
            let clone = self.launcher.start(&spec, &mut Stopwatch::start()).await?;
            clone.warm_up(&template.manifest).await
        };
        let clone = self.launcher.with_timeout(warm).await?;
        let pid = clone.jailed().pid();
        Ok(spawn_blocking(move || WorkingSet::record(pid, inside::TEMPLATE)).await??)
    }
}

/// The layers and the kernel's files are hard links where that is possible, so templates share
/// their pages.
fn fill_folder(
    template: &Template,
    layers: &[PathBuf],
    cache: &Cache,
    debian: &Debian,
) -> Result<()> {
    let folder = &template.folder;
    create_open_dir(folder).with_context(|| format!("creating {}", folder.display()))?;
    let datasets = template.manifest.dataset_files().map(|name| folder.join(name));
    let targets = template.layer_paths().into_iter().chain(datasets);
    layers.iter().zip(targets).try_for_each(|(from, to)| link_or_copy(from, &to))?;
    if let Some(least_mib) = template.manifest.layer_device_mib {
        let bytes = template.layer_lengths()?.iter().sum::<u64>().max(u64::from(least_mib) << 20);
        File::create_new(folder.join(files::LAYER_DEVICE))?.set_len(bytes)?;
    }
    if template.manifest.hypervisor.isolation() == Isolation::Vm {
        let kernel = Kernel::get(cache, debian)?;
        link_or_copy(&kernel.image(), &folder.join(files::KERNEL))?;
        link_or_copy(&kernel.module_image(), &folder.join(files::MODULES))?;
        write_initramfs(&kernel, &folder.join(files::INITRAMFS))
            .context("writing the initramfs")?;
    } else {
        fs::write(folder.join(files::AGENT), AGENT).context("writing the agent")?;
        create_open_dir(&folder.join(files::PAGES))?;
    }
    for file in fs::read_dir(folder)? {
        let file = file?;
        if file.file_type()?.is_file() {
            let mode = files::mode(file.file_name().as_ref());
            fs::set_permissions(file.path(), Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}
