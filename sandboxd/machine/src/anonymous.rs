//! A clone that has no identity yet, and so is the same as every other clone of its template.

use anyhow::{Context, Result};
use sandboxd_jail::Jailed;
use sandboxd_snapshot::{Defaults, Manifest};

use crate::control::Control;
use crate::identity::Identity;
use crate::machine::Machine;
use crate::script::Script;

/// The least that a user can run. It takes every step that all commands share.
const FIRST_COMMAND: &str = "/bin/true";

#[derive(Debug)]
pub struct AnonymousVm {
    machine: Machine,
    control: Control,
    is_paused: bool,
}

impl AnonymousVm {
    pub(crate) fn new(machine: Machine, control: Control) -> Self {
        Self { machine, control, is_paused: false }
    }

    /// Only for a VM that has booted, and so has a clock and random numbers of its own.
    pub fn into_machine(self) -> Machine {
        self.machine
    }

    pub fn jailed(&self) -> &Jailed {
        &self.machine.vm.jailed
    }

    /// Sets the guest's clock, entropy, hostname, token and variables, in one call to its agent.
    pub async fn identify(mut self, identity: Identity, defaults: &Defaults) -> Result<Machine> {
        self.resume_as(identity, defaults).await?;
        Ok(self.machine)
    }

    /// Goes through a start and a first command under random identities, so that a user won't pay
    /// for their page faults, or for their translation under emulation. The VM ends up paused.
    pub async fn warm_up(mut self, manifest: &Manifest) -> Result<Self> {
        let script = manifest.recipe.warm_up.as_deref().unwrap_or(FIRST_COMMAND);
        let session = self.machine.session(&mut self.control, &manifest.defaults).await?;
        let run = self.machine.vm.watching(session.run(Script::bash(script), &|_| {}));
        run.await.with_context(|| format!("running `{script}`"))?;
        self.pause().await?;
        self.resume_as(Identity::random(), &manifest.defaults).await?;
        self.pause().await?;
        Ok(self)
    }

    async fn pause(&mut self) -> Result<()> {
        // The guest still tidies up after its last answer, and answers this call only afterwards.
        self.machine.vm.watching(self.control.ready()).await?;
        self.is_paused = true;
        self.machine.vm.pause().await
    }

    /// The call waits in the tap until the guest runs, so it needn't wait for the VMM's answer.
    async fn resume_as(&mut self, identity: Identity, defaults: &Defaults) -> Result<()> {
        let (vm, message) = (&self.machine.vm, identity.into_message(defaults)?);
        let resume = async { if self.is_paused { vm.resume().await } else { Ok(()) } };
        let identify = async {
            vm.watching(self.control.identify(&message))
                .await
                .context("giving the guest its identity")
        };
        tokio::try_join!(biased; resume, identify).map(drop)
    }
}
