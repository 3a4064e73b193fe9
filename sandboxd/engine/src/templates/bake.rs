//! Makes a template of its layers: boots it once, follows its recipe, saves it, and tries a clone.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use guest_protocol::Settle;
use parking_lot::Mutex;
use sandboxd_jail::inside;
use sandboxd_net::egress::{Attachment, Rules};
use sandboxd_runtime::{BootFiles, MachineSpec};
use sandboxd_snapshot::{Defaults, Manifest, Recipe, Template, WorkingSet};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::Engine;
use crate::guest::{Control, Say, Script, Session};
use crate::machine::Machine;
use crate::metrics::Stopwatch;

/// Enough for a guest under nested emulation on a busy host.
pub const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// For the guest to finish what the recipe left it to do, which every clone would repeat.
const SETTLING_TIME: Duration = Duration::from_millis(500);
const READY_INTERVAL: Duration = Duration::from_secs(2);

impl Engine {
    /// The folder is removed again unless a row names it before the result is dropped.
    pub(crate) async fn bake(
        &self,
        manifest: Manifest,
        layers: Vec<PathBuf>,
        say: Say<'_>,
    ) -> Result<Arc<Template>> {
        let template = self.library.draft(manifest, layers).await?;
        let (machine, control, written) = self.boot(&template).await?;
        self.follow_recipe(&machine, control, &template.manifest, say).await?;
        let vm = &machine.vm;
        let save = async {
            vm.pause().await?;
            vm.save().await
        };
        timeout(BOOT_TIMEOUT, save).await.context("saving the guest")??;
        vm.jailed.kill();
        vm.jailed.exited().await;
        for name in written.0 {
            fs::rename(vm.jailed.folder().join(&name), template.folder.join(&name))
                .with_context(|| format!("moving {name} into {}", template.folder.display()))?;
        }
        drop(machine);
        // Sealing checks what the VMM wrote, so it comes before anything reads that.
        seal(&template).await?;
        let (runtime, sealed) = (self.cloner.runtime.clone(), template.clone());
        spawn_blocking(move || runtime.adapt_state(&sealed)).await??;

        self.record_working_set(&template).await.context("trying a clone")?.save(&template)?;
        seal(&template).await?;
        File::open(&self.library.folder)?.sync_all()?;
        self.hold_template(&template).await?;
        Ok(template)
    }

    async fn boot(&self, template: &Template) -> Result<(Machine, Control, BootFiles)> {
        let (slot, manifest) = (self.cloner.pool.take().await?, template.manifest.clone());
        let runtime = self.cloner.runtime.clone();
        let prepare = move || runtime.prepare_boot(&slot, &manifest).map(|files| (files, slot));
        let (written, slot) = spawn_blocking(prepare).await??;
        let machine = Machine::of(self.cloner.runtime.boot(slot, template).await?);
        let late =
            |_| anyhow!("the guest was not ready in {BOOT_TIMEOUT:?}{}", machine.vm.log_tail());
        let control = timeout(BOOT_TIMEOUT, machine.wait_for_agent()).await.map_err(late)??;
        Ok((machine, control, written))
    }

    /// Only the operator's limits apply to it.
    pub(crate) async fn attach_for_build(&self, machine: &Machine) -> Result<Attachment> {
        Ok(self.egress.attach(machine.vm.jailed.namespace(), &Rules::default()).await?)
    }

    async fn follow_recipe(
        &self,
        machine: &Machine,
        mut control: Control,
        manifest: &Manifest,
        say: Say<'_>,
    ) -> Result<()> {
        let (recipe, usual) = (&manifest.recipe, manifest.defaults.clone());
        let defaults = match &recipe.user {
            Some(user) => Defaults { user: user.clone(), workdir: recipe.workdir.clone(), ..usual },
            None => usual,
        };
        let _egress = self.attach_for_build(machine).await?;
        let time_limit = Duration::from_secs(self.settings.builds.ready_seconds.get().into());
        let steps = async {
            let session = machine.session(&mut control, &defaults).await?;
            machine.vm.watching(run_start_command(&session, recipe, time_limit, say)).await?;
            // What is still dirty at the snapshot would be written to disk by every clone. Commands
            // stay frozen, so that none runs in a clone before its clock and its entropy are fresh.
            machine.vm.watching(control.settle(Settle { whole: true })).await?;
            drop(control);
            match recipe.start {
                Some(_) => Ok(()),
                None => machine.wake().await,
            }
        };
        timeout(time_limit + BOOT_TIMEOUT, steps)
            .await
            .context("the guest stopped answering")??;
        sleep(SETTLING_TIME).await;
        Ok(())
    }

    async fn record_working_set(&self, template: &Arc<Template>) -> Result<WorkingSet> {
        let clone = self.cloner.in_time(async {
            let clone = self
                .cloner
                .restore(&MachineSpec::of(template.clone()), &mut Stopwatch::start())
                .await?;
            clone.warm(&template.manifest).await
        });
        Ok(WorkingSet::record(clone.await?.jailed().pid(), inside::TEMPLATE)?)
    }
}

/// Returns once the ready command has succeeded.
pub async fn run_start_command(
    session: &Session,
    recipe: &Recipe,
    time_limit: Duration,
    say: Say<'_>,
) -> Result<()> {
    let (user, workdir) = (recipe.user.as_deref(), recipe.workdir.as_deref());
    let script = |text| Script { user, workdir, ..Script::bash(text) };
    let failed =
        || format!("the start command '{}' failed", recipe.start.as_deref().unwrap_or_default());
    let running = match &recipe.start {
        Some(text) => Some(session.start(script(text)).await.with_context(failed)?),
        None => None,
    };
    let Some(ready) = &recipe.ready else {
        return Ok(());
    };
    let (output, log_tail) = (Mutex::new(String::new()), Mutex::new("it has not ended".to_owned()));
    let keep_asking = async {
        while let Err(error) =
            session.run(script(ready), &|line| *output.lock() = format!(": {line}")).await
        {
            *log_tail.lock() = format!("{error:#}{}", std::mem::take(&mut *output.lock()));
            sleep(READY_INTERVAL).await;
        }
    };
    tokio::select! {
        // One that exits with 0 may have left a daemon.
        Some(Err(error)) = async { Some(running?.finish(say).await) } => Err(error.context(failed())),
        asked = timeout(time_limit, keep_asking) => asked.map_err(|_| anyhow!(
            "the ready command '{ready}' did not succeed in {time_limit:?} \
             (builds.ready_seconds): {}",
            log_tail.lock()
        )),
    }
}

async fn seal(template: &Arc<Template>) -> Result<()> {
    let template = template.clone();
    spawn_blocking(move || template.seal()).await?
}
