//! A VM on its way from a template to a user. Each phase is a type, so that no clone is handed out
//! with the clock, the random numbers or the token that all the others have.
//!
//! ```text
//! restore --> Nameless ------------------------------- identify --> Machine
//!                \-- warm, pause --> Standby -- wake --/
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use guest_protocol::Identity;
use sandboxd_jail::{Pool, inside};
use sandboxd_runtime::{Runtime, Vm};
use sandboxd_snapshot::{Defaults, Template, WorkingSet};
use sandboxd_store::{random_bytes, random_hex};
use tokio_util::sync::DropGuard;

use crate::guest::{Control, Link, run_script};
use crate::metrics::Stopwatch;

/// The least that a user can run. It takes every step that all commands share.
pub const FIRST_COMMAND: &str = "/bin/true";

/// A VM with the link to it. Dropping this cuts the link and then kills the VM.
#[derive(Debug)]
pub struct Machine {
    pub link: Link,
    _cut: DropGuard,
    pub vm: Vm,
}

impl Machine {
    /// For a VM that has its identity, or is not a clone.
    pub fn of(vm: Vm) -> Self {
        let (link, _cut) = Link::new(vm.jailed.namespace().clone());
        Self { link, _cut, vm }
    }

    /// Gives the guest an identity that no user has, and runs `script` in it.
    pub async fn rehearse(
        &self,
        control: &mut Control,
        defaults: &Defaults,
        script: &str,
    ) -> Result<()> {
        let token = random_hex::<32>();
        let persona = Persona {
            hostname: "sandbox".into(),
            access_token: Some(token.clone()),
            env: BTreeMap::new(),
        };
        let steps = async {
            control.identify(&persona.identity(defaults)?).await?;
            run_script(&self.link, &token, script).await
        };
        self.vm.watching(steps).await
    }
}

/// What a sandbox's owner decides of its identity.
#[derive(Clone, Debug)]
pub struct Persona {
    pub hostname: String,
    pub access_token: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl Persona {
    fn identity(self, defaults: &Defaults) -> Result<Identity> {
        Ok(Identity {
            unix_nanos: SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?,
            entropy: random_bytes(),
            hostname: self.hostname,
            machine_id: random_hex::<16>(),
            access_token: self.access_token,
            env: defaults.env.clone().into_iter().chain(self.env).collect(),
            user: defaults.user.clone(),
            workdir: defaults.workdir.clone(),
        })
    }
}

/// Makes clones.
#[derive(Debug)]
pub struct Cloner {
    pub runtime: Arc<dyn Runtime>,
    pub pool: Arc<Pool>,
    pub timeout: Duration,
}

impl Cloner {
    /// Restores a clone and lets it run. Its `working_set` is mapped meanwhile.
    pub async fn restore(
        &self,
        template: &Template,
        working_set: Option<Arc<WorkingSet>>,
        watch: &mut Stopwatch,
    ) -> Result<Nameless> {
        let slot = self.pool.take().await.context("getting a jail")?;
        watch.lap("slot");
        let machine = Machine::of(self.runtime.restore(slot, template).await?);
        watch.lap("restore");
        if let Some(working_set) = working_set {
            let pid = machine.vm.jailed.pid();
            tokio::task::spawn_blocking(move || {
                // The clone takes its own faults if this fails.
                if let Err(error) = working_set.map_into(pid, inside::TEMPLATE) {
                    tracing::debug!("mapping the working set: {error}");
                }
            });
        }
        machine.vm.resume().await?;
        watch.lap("resume");
        let control = machine.vm.watching(Control::connect(&machine.link)).await?;
        watch.lap("connect");
        Ok(Nameless { machine, control })
    }

    /// Gives up on `work` when the time for a start has passed.
    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late =
            |_| anyhow!("the VM did not answer in {:?} (start.timeout_seconds)", self.timeout);
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }
}

/// A running clone that is still the same as every other.
#[derive(Debug)]
pub struct Nameless {
    machine: Machine,
    control: Control,
}

impl Nameless {
    pub async fn identify(mut self, persona: Persona, defaults: &Defaults) -> Result<Machine> {
        let identity = persona.identity(defaults)?;
        self.machine
            .vm
            .watching(self.control.identify(&identity))
            .await
            .context("giving the guest its identity")?;
        Ok(self.machine)
    }

    /// Runs a first command, so that its page faults and its translation are behind it.
    pub async fn warm(mut self, defaults: &Defaults) -> Result<Standby> {
        self.machine.rehearse(&mut self.control, defaults, FIRST_COMMAND).await?;
        // The guest is still tidying up after the command. This is answered after that.
        self.machine.vm.watching(self.control.ready()).await?;
        self.machine.vm.pause().await?;
        Ok(Standby(self))
    }
}

/// A warm, paused clone, with a connection to its agent already open.
#[derive(Debug)]
pub struct Standby(Nameless);

impl Standby {
    pub fn pid(&self) -> u32 {
        self.0.machine.vm.jailed.pid()
    }

    pub async fn wake(self) -> Result<Nameless> {
        self.0.machine.vm.resume().await?;
        Ok(self.0)
    }
}
