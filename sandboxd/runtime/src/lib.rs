//! Hypervisors, and containers, behind one trait. Nothing above this crate knows which one is in
//! use.

mod bundle;
mod cloud_hypervisor;
mod container;
mod cpu;
mod extents;
mod host;
mod machine;
mod qemu;
mod spec;
mod state_folder;
mod sysctl;
mod version;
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
pub use vm::{DiskFile, DiskKind, Vm};

#[async_trait]
pub trait Runtime: std::fmt::Debug + Send + Sync {
    /// Describes the machine that this runtime provides. A template that records an incompatible
    /// one can't be restored.
    fn hypervisor(&self) -> &Hypervisor;

    /// The root file system of this runtime's jails.
    fn root(&self) -> &Path;

    /// The devices from the host's `/dev` that this runtime needs, beyond those that every jail
    /// has.
    fn devices(&self, memory: Memory) -> Vec<String> {
        let needs = [("kvm", self.hypervisor().kvm), ("userfaultfd", memory == Memory::Lazy)];
        needs.into_iter().filter(|it| it.1).map(|it| it.0.into()).collect()
    }

    /// The settings for container slots, or `None` for a hypervisor.
    fn containers(&self) -> Option<Containers> {
        None
    }

    /// Fails, with the reason, if this runtime can't save memory on this host.
    fn check_saving(&self) -> Result<(), String> {
        sysctl::check_ptrace_scope()
    }

    /// Creates the files in a slot that a booting guest writes to. Blocks on disk I/O.
    fn prepare_boot(&self, slot: &ReadySlot, manifest: &Manifest) -> Result<BootFiles> {
        spec::prepare_boot(slot, manifest)
    }

    /// Releases the files of templates that have been removed. May block while they are unmounted.
    fn release_removed(&self) {}

    /// Boots a template that has no snapshot yet, in a slot that [`Self::prepare_boot`] has filled.
    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm>;

    /// Whether this runtime supports [`MachineSpec::extents`].
    fn maps_extents(&self) -> bool {
        false
    }

    /// Whether a VMM touches its guest's working set before any extents can be mapped.
    fn prefaults(&self) -> bool {
        false
    }

    /// Adapts the state that [`Vm::save`] wrote, which is now in the template's folder, so that
    /// clones can load it. Blocks on disk I/O.
    fn adapt_state(&self, _template: &Template) -> Result<()> {
        Ok(())
    }

    /// Starts a clone that maps the template's files. A restored clone is returned paused, and one
    /// that boots is returned running.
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

/// Finds the disk that a lost VM of the given runtime has left in its slot's `folder`.
pub fn disk_left_in(hypervisor: &str, folder: &Path) -> std::io::Result<Written> {
    let (name, written): (_, fn(_) -> _) = match hypervisor {
        container::NAME => (sandboxd_container::DISK_FILE, Written::Raw),
        _ => (spec::OVERLAY, Written::Interrupted),
    };
    // After a power cut the file itself may be missing, if the guest never flushed it. The disk
    // then counts as empty.
    Ok(match std::fs::exists(folder.join(name))? {
        true => written(folder.join(name)),
        false => Written::Interrupted("/dev/null".into()),
    })
}
