//! Hypervisors, and containers, behind one trait. Nothing above this crate knows which one is in use.

mod bundle;
mod cloud_hypervisor;
mod container;
mod cpu;
mod host;
mod machine;
mod qemu;
mod spec;
mod state_folder;
mod sysctl;
mod vm;

use std::path::Path;

use anyhow::{Result, bail};
use async_trait::async_trait;
use sandboxd_jail::{Containers, Jailed, ReadySlot};
use sandboxd_snapshot::{Hypervisor, Manifest, Memory, Template, Written};

pub use bundle::Bundle;
pub use cloud_hypervisor::Download;
pub use container::{ContainerSettings, Criu, PROBE_COMMAND, Unsavable};
pub use host::{Choice, Host, Program, Selection};
pub use machine::{DISK_PATHS, MachineSpec, State};
pub use spec::BootFiles;
pub use vm::Vm;

#[async_trait]
pub trait Runtime: std::fmt::Debug + Send + Sync {
    /// The machine that it builds. A template that records another can't be restored.
    fn hypervisor(&self) -> &Hypervisor;

    /// The root of its jails.
    fn root(&self) -> &Path;

    /// What its jails need of the host's `/dev`, beside what all have.
    fn devices(&self, memory: Memory) -> Vec<String> {
        let needs = [("kvm", self.hypervisor().kvm), ("userfaultfd", memory == Memory::Lazy)];
        needs.into_iter().filter(|it| it.1).map(|it| it.0.into()).collect()
    }

    /// What its slots need, if they hold containers.
    fn containers(&self) -> Option<Containers> {
        None
    }

    /// Why it can save no memory, if it can't.
    fn check_saving(&self) -> Result<(), String> {
        sysctl::check_ptrace_scope()
    }

    /// Gives a slot what a booting guest writes to. It blocks.
    fn prepare_boot(&self, slot: &ReadySlot, manifest: &Manifest) -> Result<BootFiles> {
        spec::prepare_boot(slot, manifest)
    }

    /// Lets go of the files of templates that have been removed. It blocks.
    fn release_removed(&self) {}

    /// Boots a template that has no snapshot yet, in a slot that [`Self::prepare_boot`] has filled.
    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm>;

    /// Whether an [`MachineSpec`] may have extents.
    fn maps_extents(&self) -> bool {
        false
    }

    /// Makes the state that [`Vm::save`] wrote, now in the template's folder, fit for clones. It
    /// blocks.
    fn adapt_state(&self, _template: &Template) -> Result<()> {
        Ok(())
    }

    /// Starts a clone, which has the template's files mapped. It is paused, unless it boots.
    async fn start(&self, slot: ReadySlot, machine: &MachineSpec) -> Result<Vm>;
}

/// Takes control of a VMM that an earlier daemon started, on whichever runtime that one used.
pub fn adopt(hypervisor: &str, jailed: Jailed) -> Result<Vm> {
    match hypervisor {
        qemu::NAME => Ok(qemu::control(jailed)),
        cloud_hypervisor::NAME => Ok(cloud_hypervisor::control(jailed)),
        container::NAME => Ok(container::control(jailed)),
        other => bail!("this sandboxd has no runtime '{other}'"),
    }
}

/// The disk that a lost VM of that runtime has left in its slot's `folder`.
pub fn disk_left_in(hypervisor: &str, folder: &Path) -> std::io::Result<Written> {
    let (name, written): (_, fn(_) -> _) = match hypervisor {
        container::NAME => (sandboxd_container::DISK_FILE, Written::Raw),
        _ => (spec::OVERLAY, Written::Interrupted),
    };
    // A power cut takes the file itself if the guest never flushed it, so it counts as empty.
    Ok(match std::fs::exists(folder.join(name))? {
        true => written(folder.join(name)),
        false => Written::Interrupted("/dev/null".into()),
    })
}
