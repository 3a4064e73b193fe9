//! QEMU, on KVM or with an emulated CPU.
//!
//! A template boots with its memory in a shared mapping of a file, and is saved by a migration
//! that skips shared memory. A clone maps that file privately and loads the same stream. A
//! clone is saved without any RAM, even its firmware, which Linux has no use for once it has
//! booted.

mod install;
mod options;
mod qmp;

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use sandboxd_jail::{Jailed, Mount, ReadySlot};
use sandboxd_snapshot::{Hypervisor, Template, files};
use tokio::task::spawn_blocking;

pub(crate) use self::install::{bundle_debians, bundle_installed, has_debians};
use self::options::options;
use self::qmp::{Qmp, STREAM_FILE};
use crate::cpu::Cpu;
use crate::machine::restore_folder;
use crate::spec::{self, in_template};
use crate::{Bundle, MachineSpec, Runtime, State, Vm};

pub(crate) const NAME: &str = "qemu";
pub(crate) const PROGRAM: &str = "qemu-system-x86_64";
/// The oldest usable version. Earlier ones open the memory file for writing, and emulate some
/// instructions wrongly.
pub(crate) const OLDEST: u32 = 10;
/// QEMU's machine type, and after the slash the version of our set of devices.
const MACHINE: &str = "pc-i440fx-10.0/2";
const EMULATED_CPU: &str = "max";

#[derive(Debug)]
pub(crate) struct Qemu {
    bundle: Bundle,
    hypervisor: Hypervisor,
}

pub(crate) fn control(jailed: Jailed) -> Vm {
    Vm { jailed, monitor: Box::new(Qmp::default()) }
}

impl Qemu {
    /// QEMU uses KVM if `host_cpu` is given, and emulates a CPU otherwise.
    pub fn new(bundle: Bundle, version: String, host_cpu: Option<Cpu>) -> Self {
        let kvm = host_cpu.is_some();
        let cpu = host_cpu.unwrap_or(Cpu { flags: vec![EMULATED_CPU.into()], ..Cpu::default() });
        let hypervisor = Hypervisor {
            name: NAME.into(),
            version,
            machine: MACHINE.into(),
            patches: Vec::new(),
            kvm,
            cpu: cpu.flags,
            cpuid: cpu.cpuid,
        };
        Self { bundle, hypervisor }
    }

    async fn launch(
        &self,
        slot: ReadySlot,
        template: &Template,
        machine: Option<&MachineSpec>,
        mounts: Vec<Mount>,
    ) -> Result<Jailed> {
        let arguments = spec::arguments(options(template, machine, self.hypervisor.kvm)?);
        slot.launch(spec::launch(&self.bundle.program, arguments, template, mounts)?).await
    }
}

#[async_trait]
impl Runtime for Qemu {
    fn hypervisor(&self) -> &Hypervisor {
        &self.hypervisor
    }

    fn root(&self) -> &Path {
        &self.bundle.root
    }

    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm> {
        self.launch(slot, template, None, Vec::new()).await.map(control)
    }

    fn maps_extents(&self) -> bool {
        self.check_saving().is_ok()
    }

    async fn start(&self, slot: ReadySlot, machine: &MachineSpec) -> Result<Vm> {
        let (mut mounts, mut state) = (machine.prepare_slot(&slot)?, in_template(files::STATE));
        if let State::Saved(memory) = &machine.state {
            let folder;
            (folder, state) = restore_folder(&slot)?;
            folder.create_file(STREAM_FILE)?.write_all(&memory.devices)?;
            mounts.push(folder);
        }
        let (qmp, jailed) =
            (Qmp::default(), self.launch(slot, &machine.template, Some(machine), mounts).await?);
        let vm = Vm { jailed, monitor: Box::new(qmp.clone()) };
        // Devices read the guest's memory as they load, so the memory is restored first.
        if let Some(extents) = machine.extents.clone() {
            vm.watching(qmp.ready(&vm.jailed)).await?;
            vm.map_extents(extents, machine.template.manifest.shape).await?;
        }
        if let State::Saved(memory) = machine.state.clone()
            && memory.bytes() > 0
        {
            vm.watching(qmp.ready(&vm.jailed)).await?;
            let ram = vm.ram(machine.template.manifest.shape)?;
            spawn_blocking(move || memory.replay(|first, pages| ram.write(first, pages))).await??;
        }
        if !matches!(machine.state, State::Off) {
            vm.watching(qmp.load(&vm.jailed, &state)).await?;
        }
        Ok(vm)
    }
}
