//! A VM on its way from a template to a user. Each phase is a type, so that no clone is handed out
//! with the clock, the random numbers or the token that all the others have.
//!
//! ```text
//! restore --> Nameless -- identify --> Machine
//!              ^    |
//!              +----+ warm: it waits, paused, as a standby
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use guest_protocol::{Identity, Wake};
use sandboxd_jail::{Jailed, SlotPool, StoppedSlot, inside};
use sandboxd_runtime::{MachineSpec, Runtime, State, Vm};
use sandboxd_snapshot::{Defaults, Hypervisor, Manifest, TierFile};
use sandboxd_store::{random_bytes, random_hex};
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use crate::guest::{Control, Link, Script, Session};
use crate::metrics::Stopwatch;

/// The least that a user can run. It takes every step that all commands share.
const FIRST_COMMAND: &str = "/bin/true";

const WAKE_TIMEOUT: Duration = Duration::from_secs(5);
const KNOCK_INTERVAL: Duration = Duration::from_millis(200);

/// A VM with the link to it. Dropping this cuts the link and then kills the VM.
#[derive(Debug)]
pub struct Machine {
    pub link: Link,
    _cut: DropGuard,
    pub vm: Vm,
    /// The files of the pool that it maps.
    _mapped: Vec<Arc<TierFile>>,
}

impl Machine {
    /// For a VM that has its identity, or is not a clone.
    pub fn of(vm: Vm) -> Self {
        let (link, _cut) = Link::new(vm.jailed.namespace().clone());
        Self { link, _cut, vm, _mapped: Vec::new() }
    }

    /// Connects to the agent of a guest that is booting.
    pub async fn wait_for_agent(&self) -> Result<Control> {
        let knock = async {
            let mut time_limit = KNOCK_INTERVAL;
            loop {
                // A new attempt, because TCP's own retries soon come seconds apart.
                match timeout(time_limit, Control::connect(&self.link)).await {
                    Ok(Ok(control)) => return Ok(control),
                    Ok(Err(_)) => sleep(KNOCK_INTERVAL).await,
                    Err(_) => time_limit += time_limit / 20,
                }
            }
        };
        self.vm.watching(knock).await
    }

    /// Undoes whatever a snapshot has done to it, however far that got. It fails if the VM can't be
    /// made to run, and otherwise says whether the agent has answered. It must not be cancelled
    /// lightly, since it may pause the VM on the way.
    pub async fn carry_on(&self) -> Result<bool> {
        if !self.vm.is_running().await? {
            self.vm.resume().await?;
        }
        if self.wake().await.is_ok() {
            return Ok(true);
        }
        // When a pause fails, Cloud Hypervisor leaves the vCPUs parked, goes on to report the VM as
        // running, and so refuses to resume it. Only a pause that succeeds leads out of that.
        self.vm.pause().await?;
        self.vm.resume().await?;
        Ok(self.wake().await.is_ok())
    }

    /// Has the agent set the clock and thaw the commands.
    pub async fn wake(&self) -> Result<()> {
        let wake = async {
            Control::connect(&self.link).await?.wake(Wake { unix_nanos: unix_nanos()? }).await
        };
        let late = |_| anyhow!("its agent did not answer in {WAKE_TIMEOUT:?}");
        timeout(WAKE_TIMEOUT, self.vm.watching(wake)).await.map_err(late)?
    }

    /// Cuts the link and kills the VM, but keeps its disk.
    pub async fn stop(self) -> StoppedSlot {
        drop(self._cut);
        self.vm.jailed.stop().await
    }

    /// Gives the guest an identity that no user has. It ends the streams of any earlier session.
    pub async fn session(&self, control: &mut Control, defaults: &Defaults) -> Result<Session> {
        let persona = Persona::nobody();
        let token = persona.access_token.clone().unwrap_or_default();
        self.vm.watching(control.identify(&persona.identity(defaults)?)).await?;
        Ok(Session { link: self.link.clone(), token })
    }
}

/// What a sandbox's owner decides of its identity.
#[derive(Clone, Debug)]
pub struct Persona {
    pub hostname: String,
    pub access_token: Option<String>,
    pub env: BTreeMap<String, String>,
    pub boot_reason: Option<String>,
}

impl Persona {
    /// What is the same in every sandbox, so that a template's start command can have it too.
    pub fn common_env() -> BTreeMap<String, String> {
        [("BROWSER_CDP_URL".into(), format!("http://{}", guest_protocol::BROWSER))].into()
    }

    fn nobody() -> Self {
        Self {
            hostname: random_hex::<8>(),
            access_token: Some(random_hex::<32>()),
            env: Self::common_env(),
            boot_reason: None,
        }
    }

    fn identity(self, defaults: &Defaults) -> Result<Identity> {
        Ok(Identity {
            unix_nanos: unix_nanos()?,
            // The same after a boot from disk.
            machine_id: blake3::hash(self.hostname.as_bytes()).to_hex()[..32].into(),
            entropy: random_bytes(),
            hostname: self.hostname,
            access_token: self.access_token,
            env: defaults.env.clone().into_iter().chain(self.env).collect(),
            user: defaults.user.clone(),
            workdir: defaults.workdir.clone(),
            boot_reason: self.boot_reason,
        })
    }
}

fn unix_nanos() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?)
}

/// Makes clones.
#[derive(Debug)]
pub struct Cloner {
    pub runtime: Arc<dyn Runtime>,
    /// These only restore what they have saved.
    pub earlier_runtimes: Vec<Arc<dyn Runtime>>,
    pub pool: Arc<SlotPool>,
    pub timeout: Duration,
}

impl Cloner {
    /// The runtime that can restore what this hypervisor saved. The error says why the usual one
    /// can't.
    pub fn runtime_for(&self, saved_by: &Hypervisor) -> Result<&Arc<dyn Runtime>> {
        saved_by.fits(self.runtime.hypervisor()).map(|()| &self.runtime).or_else(|error| {
            let mut others = self.earlier_runtimes.iter();
            others.find(|it| saved_by.fits(it.hypervisor()).is_ok()).ok_or(error)
        })
    }

    /// Restores or boots a clone and lets it run. Its working set is mapped meanwhile.
    pub async fn restore(&self, origin: &MachineSpec, watch: &mut Stopwatch) -> Result<Nameless> {
        let runtime = match &origin.state {
            State::Saved(memory) => self.runtime_for(&memory.hypervisor)?,
            State::Template | State::Off => &self.runtime,
        };
        let slot = if Arc::ptr_eq(runtime, &self.runtime) {
            self.pool.take().await
        } else {
            let devices = runtime.devices(origin.template.manifest.memory);
            self.pool.take_with(runtime.root().into(), devices).await
        };
        let slot = slot.context("getting a jail")?;
        watch.lap("slot");
        let _mapped = origin
            .replacements
            .iter()
            .map(|(_, file)| file)
            .chain(origin.extents.iter().flat_map(|extents| &extents.placed))
            .cloned()
            .collect();
        let machine = Machine { _mapped, ..Machine::of(runtime.start(slot, origin).await?) };
        if origin.disk.is_some() {
            machine.vm.note_hypervisor(runtime.hypervisor())?;
        }
        watch.lap("restore");
        if let State::Off = origin.state {
            let control = machine.wait_for_agent().await?;
            watch.lap("boot");
            return Ok(Nameless { machine, control, is_paused: false });
        }
        if let Some(working_set) = origin.working_set.clone() {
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
        let control = machine.vm.watching(Control::connect_lasting(&machine.link)).await?;
        watch.lap("connect");
        Ok(Nameless { machine, control, is_paused: false })
    }

    /// Gives up on `work` when the time for a start has passed.
    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late =
            |_| anyhow!("the VM did not answer in {:?} (start.timeout_seconds)", self.timeout);
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }
}

/// A clone that is still the same as every other, with a connection to its agent.
#[derive(Debug)]
pub struct Nameless {
    machine: Machine,
    control: Control,
    is_paused: bool,
}

impl Nameless {
    /// For a VM that has booted, and so is like no other.
    pub fn into_machine(self) -> Machine {
        self.machine
    }

    pub fn jailed(&self) -> &Jailed {
        &self.machine.vm.jailed
    }

    pub async fn identify(mut self, persona: Persona, defaults: &Defaults) -> Result<Machine> {
        self.wake_as(persona, defaults).await?;
        Ok(self.machine)
    }

    /// Goes through a hand-out and a first command, so that their page faults and their translation
    /// are behind it. It ends up paused.
    pub async fn warm(mut self, manifest: &Manifest) -> Result<Self> {
        let (defaults, script) =
            (&manifest.defaults, manifest.recipe.warm_up.as_deref().unwrap_or(FIRST_COMMAND));
        let session = self.machine.session(&mut self.control, defaults).await?;
        let warm_up = self.machine.vm.watching(session.run(Script::bash(script), &|_| {}));
        warm_up.await.with_context(|| format!("running `{script}`"))?;
        self.sleep().await?;
        self.wake_as(Persona::nobody(), defaults).await?;
        self.sleep().await?;
        Ok(self)
    }

    async fn sleep(&mut self) -> Result<()> {
        // The guest is still tidying up after its last answer. This is answered after that.
        self.machine.vm.watching(self.control.ready()).await?;
        self.is_paused = true;
        self.machine.vm.pause().await
    }

    /// The call waits in the tap until the guest runs, so it needn't wait for the VMM's answer.
    async fn wake_as(&mut self, persona: Persona, defaults: &Defaults) -> Result<()> {
        let (vm, identity) = (&self.machine.vm, persona.identity(defaults)?);
        let resume = async { if self.is_paused { vm.resume().await } else { Ok(()) } };
        let identify = async {
            vm.watching(self.control.identify(&identity))
                .await
                .context("giving the guest its identity")
        };
        tokio::try_join!(biased; resume, identify).map(drop)
    }
}
