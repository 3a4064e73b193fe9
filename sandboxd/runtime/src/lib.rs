//! Hypervisors behind one trait. Nothing above this crate knows which one is in use.

mod bundle;
mod cloud_hypervisor;
mod host;
mod origin;
mod qemu;
mod spec;
mod state_folder;
mod vm;

use std::path::Path;

use anyhow::{Result, bail};
use async_trait::async_trait;
use sandboxd_jail::{Jailed, ReadySlot};
use sandboxd_snapshot::{Hypervisor, Template};

pub use bundle::Bundle;
pub use host::{Choice, Host, Program, Selection};
pub use origin::{DISK_PATHS, Origin, State};
pub use spec::{BootFiles, prepare_boot};
pub use vm::Vm;

#[async_trait]
pub trait Runtime: std::fmt::Debug + Send + Sync {
    /// The machine that it builds. A template that records another can't be restored.
    fn hypervisor(&self) -> &Hypervisor;

    /// The root of its jails.
    fn root(&self) -> &Path;

    /// Boots a template that has no snapshot yet, in a slot that [`prepare_boot`] has filled.
    async fn boot(&self, slot: ReadySlot, template: &Template) -> Result<Vm>;

    /// Whether an [`Origin`] may have extents.
    fn maps_extents(&self) -> bool {
        false
    }

    /// Makes the state that [`Vm::save`] wrote, now in the template's folder, fit for clones.
    fn adapt_state(&self, _template: &Template) -> Result<()> {
        Ok(())
    }

    /// Starts a clone, which has the template's files mapped. It is paused, unless it boots.
    async fn start(&self, slot: ReadySlot, origin: &Origin) -> Result<Vm>;
}

/// Takes control of a VMM that an earlier daemon started, on whichever runtime that one used.
pub fn adopt(hypervisor: &str, jailed: Jailed) -> Result<Vm> {
    match hypervisor {
        qemu::NAME => Ok(qemu::control(jailed)),
        cloud_hypervisor::NAME => Ok(cloud_hypervisor::control(jailed)),
        other => bail!("this sandboxd has no runtime '{other}'"),
    }
}
