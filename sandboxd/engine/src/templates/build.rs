//! Builds a template: gathers its files, boots it once, saves it, and tries a clone of it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use guest_image::{Kernel, Stock, link_or_copy, write_initramfs};
use sandboxd_jail::{create_open_dir, inside};
use sandboxd_runtime::{Origin, prepare_boot};
use sandboxd_snapshot::{Template, WorkingSet, files};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::Library;
use crate::machine::{Cloner, Machine};
use crate::metrics::Stopwatch;

/// Enough for a guest under nested emulation on a busy host.
const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// For the guest to finish what the warm-up left it to do, which every clone would repeat.
const SETTLING_TIME: Duration = Duration::from_millis(500);

impl Library {
    pub(super) async fn build(
        &self,
        stock: &'static Stock,
        template: &Template,
        cloner: &Cloner,
    ) -> Result<()> {
        let (cache, debian, copy) = (self.cache.clone(), self.debian.clone(), template.clone());
        spawn_blocking(move || {
            let (kernel, image) = (Kernel::get(&cache, &debian)?, stock.image(&cache, &debian)?);
            let path = |name: &str| copy.folder.join(name);
            create_open_dir(&copy.folder)
                .with_context(|| format!("creating {}", copy.folder.display()))?;
            link_or_copy(&kernel.image(), &path(files::KERNEL))?;
            link_or_copy(&image, &path(&copy.manifest.layers[0]))?;
            write_initramfs(&kernel, &path(files::INITRAMFS)).context("writing the initramfs")?;
            for file in fs::read_dir(&copy.folder)? {
                fs::set_permissions(file?.path(), Permissions::from_mode(0o444))?;
            }
            anyhow::Ok(())
        })
        .await??;

        tracing::info!(
            cpus = template.manifest.shape.cpus,
            memory_mib = template.manifest.shape.memory_mib,
            "booting the {} template (once; sandboxes are restored from it)",
            stock.name
        );
        let started = Instant::now();
        if let Err(error) = boot_and_save(stock, template, cloner).await {
            // Under nested emulation, a guest now and then resets as it boots.
            if started.elapsed() >= BOOT_TIMEOUT {
                return Err(error);
            }
            tracing::warn!("booting once more: {error:#}");
            boot_and_save(stock, template, cloner).await?;
        }
        // Sealing checks what the VMM wrote, so it comes before anything reads that.
        seal(template).await?;
        cloner.runtime.adapt_state(template)?;

        let working_set = record_working_set(template, cloner).await.context("trying a clone")?;
        working_set.save(template)?;
        seal(template).await?;
        File::open(&self.folder)?.sync_all()?;
        tracing::info!(
            "the {} template is ready after {:.1?}; a first command touches {} MiB of it",
            stock.name,
            started.elapsed(),
            working_set.bytes() >> 20
        );
        Ok(())
    }
}

async fn boot_and_save(stock: &Stock, template: &Template, cloner: &Cloner) -> Result<()> {
    let (slot, manifest) = (cloner.pool.take().await?, template.manifest.clone());
    let (written, slot) =
        spawn_blocking(move || prepare_boot(&slot, &manifest).map(|files| (files, slot))).await??;
    let machine = Machine::of(cloner.runtime.boot(slot, template).await?);
    let vm = &machine.vm;

    let steps = async {
        let mut control = machine.wait_for_agent().await?;
        // What is still dirty at the snapshot would be written to disk by every clone.
        let script = format!("{}; sync", stock.warm_up);
        machine.rehearse(&mut control, &template.manifest.defaults, &script).await?;
        drop(control);
        sleep(SETTLING_TIME).await;
        vm.pause().await?;
        vm.save().await
    };
    let late = |_| anyhow!("the guest was not ready in {BOOT_TIMEOUT:?}{}", vm.last_words());
    timeout(BOOT_TIMEOUT, steps).await.map_err(late)??;

    vm.jailed.kill();
    vm.jailed.exited().await;
    for name in written.0 {
        fs::rename(vm.jailed.folder().join(&name), template.folder.join(&name))
            .with_context(|| format!("moving {name} into {}", template.folder.display()))?;
    }
    Ok(())
}

async fn record_working_set(template: &Template, cloner: &Cloner) -> Result<WorkingSet> {
    let clone = cloner.in_time(async {
        cloner
            .restore(&Origin::of(template.clone().into()), &mut Stopwatch::start())
            .await?
            .warm(&template.manifest.defaults)
            .await
    });
    let clone = clone.await?;
    Ok(WorkingSet::record(clone.jailed().pid(), inside::TEMPLATE)?)
}

async fn seal(template: &Template) -> Result<()> {
    let template = template.clone();
    spawn_blocking(move || template.seal()).await?
}
