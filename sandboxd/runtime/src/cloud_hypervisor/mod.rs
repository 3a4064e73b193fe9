//! Cloud Hypervisor on KVM. It works unpatched, and uses our optional patches where the build has
//! them.
//!
//! A template boots with its memory in a shared mapping of a file, which a snapshot then skips.
//! In the saved configuration that mapping is made private, so a clone maps the file
//! copy-on-write. Every jail has the same paths, so one configuration serves all clones.

mod api;
mod download;
mod patches;
mod state;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandboxd_jail::{Jailed, Launch, Mount, ReadySlot, inside};
use sandboxd_snapshot::{Hypervisor, Memory, Template, files};
use sandboxd_sys::lease::Lease;
use tokio::task::spawn_blocking;

use self::api::Api;
pub use self::download::Download;
pub(crate) use self::patches::patches_of;
use crate::cpu::Cpu;
use crate::machine::restore_folder;
use crate::spec::{self, OVERLAY, in_slot, in_template};
use crate::{Bundle, MachineSpec, Runtime, State, Vm};

pub(crate) const NAME: &str = "cloud-hypervisor";
pub(crate) const OLDEST: u32 = 53;
/// The version of our set of devices.
const MACHINE: &str = "x86_64/1";
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct CloudHypervisor {
    bundle: Bundle,
    hypervisor: Hypervisor,
}

pub(crate) fn control(jailed: Jailed) -> Vm {
    Vm { jailed, monitor: Box::new(Api::default()) }
}

impl CloudHypervisor {
    pub fn new(bundle: Bundle, version: String, cpu: Cpu) -> Result<Self> {
        let patches = patches_of(&bundle.command_line())?;
        let hypervisor = Hypervisor {
            name: NAME.into(),
            version,
            machine: MACHINE.into(),
            kvm: true,
            cpu: cpu.flags,
            cpuid: cpu.cpuid,
            patches,
        };
        Ok(Self { bundle, hypervisor })
    }

    async fn launch(
        &self,
        slot: ReadySlot,
        template: &Template,
        mut options: Vec<(&str, String)>,
        mounts: Vec<Mount>,
    ) -> Result<(Vm, Api)> {
        options.push(("--api-socket", format!("fd={}", inside::CONTROL_FD)));
        // Only a template's own first boot has no overlay. Its holes are real.
        let ignores_large_holes = slot.folder().join(OVERLAY).exists();
        let launch =
            spec::launch(&self.bundle.program, spec::arguments(options), template, mounts)?;
        let launch = Launch { ignores_large_holes, ..launch };
        let (jailed, api) = (slot.launch(launch).await?, Api::default());
        Ok((Vm { jailed, monitor: Box::new(api.clone()) }, api))
    }

    /// Boots a VM from its kernel. `mounts` is `None` for a template's own first boot.
    async fn power_on(
        &self,
        slot: ReadySlot,
        template: &Template,
        mounts: Option<Vec<Mount>>,
    ) -> Result<Vm> {
        let manifest = &template.manifest;
        let (disk, memory) = if mounts.is_some() {
            let disk = format!("{},image_type=qcow2,backing_files=on", in_slot(OVERLAY));
            (disk, format!("{},shared=off", in_template(files::MEMORY)))
        } else {
            let disk =
                format!("{},image_type={}", in_slot(&manifest.disk.file), manifest.disk.format);
            (disk, format!("{},shared=on", in_slot(files::MEMORY)))
        };
        let mut options = vec![
            ("--kernel", in_slot(files::KERNEL)),
            ("--initramfs", in_template(files::INITRAMFS)),
            ("--cmdline", spec::kernel_command_line(manifest, true)),
            ("--cpus", format!("boot={},nested=off", manifest.shape.cpus)),
            ("--net", format!("id=net,fd={},mac={}", inside::TAP_FD, spec::guest_mac())),
            ("--serial", "tty".into()),
            ("--console", "off".into()),
        ];
        let size = manifest.shape.memory_bytes();
        match manifest.memory {
            Memory::Copy | Memory::Lazy => options.push(("--memory", format!("size={size}"))),
            Memory::Mmap => options.extend([
                ("--memory", "size=0".into()),
                ("--memory-zone", format!("id=ram,size={size},file={memory}")),
            ]),
        }
        if manifest.memory == Memory::Mmap {
            options.push(("--balloon", "size=0,free_page_reporting=on".into()));
        }
        let layers = manifest.images().map(|name| in_template(&name));
        if manifest.root.is_pmem() {
            options.push(("--disk", format!("path={disk},direct=on")));
            // With discard_writes the file is opened read-only and mapped privately.
            options.push(("--pmem", String::new()));
            options.extend(layers.map(|path| ("", format!("file={path},discard_writes=on"))));
        } else {
            options.push(("--disk", format!("path={disk}")));
            options.extend(layers.map(|it| ("", format!("path={it},image_type=raw,readonly=on"))));
        }

        // A guest that resets would boot again without its identity. To prevent that, the kernel
        // file is removed once it has been loaded, so that the VMM exits on a reset.
        let kernel = slot.folder().join(files::KERNEL);
        let (from, to) = (template.folder.join(files::KERNEL), kernel.clone());
        spawn_blocking(move || guest_image::link_or_copy(&from, &to)).await??;
        let (vm, api) = self.launch(slot, template, options, mounts.unwrap_or_default()).await?;
        vm.watching(api.wait_until_running(&vm.jailed)).await?;
        tokio::fs::remove_file(kernel).await?;
        Ok(vm)
    }
}

#[async_trait]
impl Runtime for CloudHypervisor {
    fn hypervisor(&self) -> &Hypervisor {
        &self.hypervisor
    }

    fn root(&self) -> &Path {
        &self.bundle.root
    }

    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        self.power_on(slot, template, None).await
    }

    fn maps_extents(&self) -> bool {
        self.check_saving().is_ok() && crate::sysctl::has_leases()
    }

    fn prefaults(&self) -> bool {
        self.hypervisor.patches.iter().any(|name| name == patches::PREFAULT)
    }

    fn adapt_state(&self, template: &Template) -> Result<()> {
        state::adapt(template)
    }

    async fn start(&self, slot: ReadySlot, machine: &MachineSpec) -> Result<Vm> {
        let (template, mut mounts) = (&machine.template, machine.prepare_slot(&slot)?);
        let (mut source, mut pages) = (in_template(files::STATE), None);
        let prefault = machine
            .working_set
            .as_ref()
            .filter(|_| self.prefaults() && template.manifest.memory == Memory::Mmap);
        // The template holds frozen processes, so the guest's clock must not jump. See
        // `hold_clock`.
        let is_frozen =
            template.manifest.recipe.starts_processes() && template.manifest.memory == Memory::Mmap;
        if let State::Off = machine.state {
            return self.power_on(slot, template, Some(mounts)).await;
        } else if prefault.is_some() || is_frozen || !matches!(machine.state, State::Template) {
            let folder;
            (folder, source) = restore_folder(&slot)?;
            if let State::Saved(memory) = machine.state.clone() {
                let file =
                    state::lay_out(&folder, &memory, template.manifest.shape.memory_bytes())?;
                pages = Some(spawn_blocking(move || state::fill(file, &memory)).await??);
            } else {
                state::copy_from_template(&folder, template)?;
            }
            prefault.map(|set| state::list_working_set(&folder, set)).transpose()?;
            mounts.push(folder);
        }
        let mut restore = format!("source_url=file://{source},net_fds=[net@[{}]]", inside::TAP_FD);
        if template.manifest.memory == Memory::Lazy {
            restore += ",memory_restore_mode=ondemand";
        }
        let lease = pages.as_ref().filter(|_| machine.extents.is_some()).map(Lease::take);
        let lease = lease.transpose().context("taking a lease on the file of its pages")?;
        let (vm, api) = self.launch(slot, template, vec![("--restore", restore)], mounts).await?;
        let mut extents = machine.extents.clone();
        // Devices read the guest's memory as they load, so a snapshot's pages must be there first.
        // The VMM opens that file when it has mapped the memory, and before it makes any device.
        if let Some((lease, extents)) = lease.and_then(|lease| Some((lease, extents.take()?))) {
            let opened = async {
                while !lease.is_wanted()? {
                    tokio::time::sleep(LEASE_POLL_INTERVAL).await;
                }
                Ok(())
            };
            vm.watching(opened).await?;
            vm.map_extents(extents, template.manifest.shape).await?;
            lease.release().context("the VMM went on before its memory was mapped")?;
        }
        vm.watching(api.wait_for_vm(&vm.jailed)).await?;
        if let Some(extents) = extents {
            vm.map_extents(extents, template.manifest.shape).await?;
        }
        if let Some(file) = pages {
            spawn_blocking(move || file.set_len(0)).await??;
        }
        Ok(vm)
    }
}
