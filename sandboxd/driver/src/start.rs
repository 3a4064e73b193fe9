//! The start path: gets a sandbox a standby or a new VM, with its identity and its network.

use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use sandboxd_common::{Result, StartSettings, Stopwatch, Tasks, set_gauge};
use sandboxd_governor::Pressure;
use sandboxd_machine::{AnonymousVm, Identity, Machine, Session, egress_rules, run_start_command};
use sandboxd_net::egress::Attachment;
use sandboxd_sandbox::{Driver, RestoreMode, StartSource, Started};
use sandboxd_snapshot::{Hypervisor, Recipe};
use sandboxd_store::{Base, Keep, SandboxRecord, SandboxSpec};
use sandboxd_templates::Templates;

use crate::host::Host;
use crate::machine_spec::{self, StartKind};
use crate::network::Prepared;
use crate::standby::Standbys;
use crate::vm::RunningVm;

/// About the most that a new VM takes before it has run a command.
const START_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub struct VmDriver {
    pub(crate) host: Arc<Host>,
    templates: Arc<Templates>,
    standbys: Arc<Standbys>,
}

#[async_trait]
impl Driver for VmDriver {
    async fn start(
        &self,
        source: &StartSource,
        record: &mut SandboxRecord,
        fault: Option<&str>,
        watch: &mut Stopwatch,
    ) -> Result<Started> {
        let (template, Host { launcher, volumes, .. }) = (source.template(), &*self.host);
        let is_for_reading = matches!(source, StartSource::Snapshot(_, RestoreMode::ReadFiles));
        let plan = volumes.plan(record, &template.manifest, is_for_reading).await?;
        let identity = |kind| {
            let mut identity =
                Identity::of_sandbox(record, fault.filter(|_| kind == StartKind::Boot));
            (identity.is_for_reading, identity.mounts) = (is_for_reading, plan.mounts.clone());
            identity
        };
        let network = self.host.networks.prepare(record).await?;
        let (machine, egress, kind) =
            self.launch(source, record, &network, &identity, watch).await?;
        let connect = volumes.connect(plan, &machine, record.first_start.is_none());
        let mounts = launcher.with_timeout(async { Ok(connect.await?) }).await?;
        if kind == StartKind::Boot && fault.is_some() {
            self.rerun_start_command(&machine, record, &template.manifest.recipe).await;
        }
        watch.lap("identity");
        let jailed = &machine.vm.jailed;
        (record.slot, record.lease) = (jailed.lease().slot, jailed.lease().id.clone());
        record.build_id = template.id();
        record.hypervisor = machine.vm.runtime().into();
        record.envd_version = template.manifest.agent.envd_version.clone();
        record.disk_mib = template.manifest.shape.disk_mib;
        if let StartSource::Snapshot(snapshot, _) = source {
            let (snapshot, is_mapped) = (snapshot.id().into(), kind.maps_image());
            record.base = Some(Base { snapshot, is_own: false, is_mapped });
        }
        let pid = jailed.pid();
        let mut vm = Box::new(RunningVm::new(self.host.clone(), machine, egress, record));
        vm.mounts = mounts;
        if let Some(certificate) = network.certificate.filter(|_| !is_for_reading) {
            match vm.guest.trust(record, &certificate, false).await {
                Err(error) if record.first_start.is_none() => return Err(error),
                // It has the authority already, unless its rules are new. Its disk may be full.
                Err(error) => tracing::warn!("{error}"),
                Ok(()) => watch.lap("trust"),
            }
        }
        Ok(Started { vm, kind: kind.label(), pid })
    }

    fn check(&self, spec: &SandboxSpec) -> Result<()> {
        egress_rules(&spec.network)?;
        if !spec.volumes.is_empty() {
            self.host.launcher.require_vms("mounting a volume")?;
        }
        match spec.auto_pause {
            Some(Keep::Memory) => self.host.launcher.check_saving_memory(None),
            Some(Keep::Disk) | None => Ok(()),
        }
    }
}

impl VmDriver {
    pub fn new(
        host: Host,
        templates: Arc<Templates>,
        settings: StartSettings,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let standbys = Arc::new(Standbys {
            settings,
            templates: templates.clone(),
            admission: host.admission.clone(),
            governor: host.governor.clone(),
            tasks: tasks.clone(),
            queues: Default::default(),
        });
        let (own, local) = (standbys.clone(), host.artifacts.local.clone());
        tasks.spawn_until_stopped(async move { own.follow(&local.loaded).await });
        Arc::new(Self { host: host.into(), templates, standbys })
    }

    /// The one that new sandboxes run on.
    pub fn hypervisor(&self) -> &Hypervisor {
        self.host.launcher.hypervisor()
    }

    pub fn networks(&self) -> &crate::Networks {
        &self.host.networks
    }

    pub fn pressure(&self) -> Pressure {
        self.host.governor.pressure()
    }

    /// Brings the gauges of standbys, slots and browsers up to date.
    pub fn update_gauges(&self) {
        let Host { launcher, browsers, metrics, .. } = &*self.host;
        let (slots, browsers) = (launcher.slots.counts(), browsers.counts());
        set_gauge(&metrics.standbys, self.standbys.count());
        set_gauge(&metrics.browsers, browsers.browsers);
        set_gauge(&metrics.browser_agents, browsers.agents);
        set_gauge(&metrics.ready_slots, slots.ready);
        set_gauge(&metrics.slots, slots.all);
        set_gauge(&metrics.slots_built, launcher.slots.built());
    }

    async fn launch(
        &self,
        source: &StartSource,
        record: &SandboxRecord,
        network: &Prepared,
        identity: &(impl Fn(StartKind) -> Identity + Sync),
        watch: &mut Stopwatch,
    ) -> Result<(Machine, Option<Attachment>, StartKind)> {
        let (launcher, manifest) = (&self.host.launcher, &source.template().manifest);
        launcher.check_isolation(manifest)?;
        let hand_out = async |vm: AnonymousVm, kind| {
            let namespace = vm.jailed().namespace().clone();
            let attach = async {
                // The guest gets its call first, and works on it meanwhile.
                tokio::task::yield_now().await;
                network.attach(record, &namespace).await
            };
            let (machine, egress) =
                tokio::join!(vm.identify(identity(kind), &manifest.defaults), attach);
            anyhow::Ok((machine?, egress, kind))
        };
        watch.lap("admit");

        // Most images are used once, so they get no standbys.
        if let StartSource::Template(template) = source
            && !manifest.is_image
            && let Some(standby) = self.standbys.take(template, &record.team)
        {
            match launcher.with_timeout(hand_out(standby, StartKind::Standby)).await {
                Ok(launched) => return Ok(launched),
                Err(error) => {
                    tracing::warn!("a standby failed, so a new clone takes its place: {error:#}")
                }
            }
        }

        let (admission, governor) = (&self.host.admission, &self.host.governor);
        governor.wait_for(&governor.ask_for_room(&record.team, START_BYTES)).await?;
        let mut turn = admission.turn_to_start(&record.team).await?;
        watch.lap("queue");
        let (spec, kind) = machine_spec::describe(&self.host, &self.templates, source).await?;
        let copied = Some(spec.copied_bytes()).filter(|&bytes| bytes > START_BYTES);
        let room = copied.map(|bytes| governor.ask_for_room(&record.team, bytes));
        if let Some(room) = room.as_ref().filter(|room| !room.is_granted()) {
            drop(turn);
            governor.wait_for(room).await?;
            turn = admission.turn_to_start(&record.team).await?;
        }
        let start = async { hand_out(launcher.start(&spec, watch).await?, kind).await };
        let launched = launcher.with_timeout(start).await.context("starting the sandbox")?;
        drop((turn, room));
        Ok(launched)
    }

    /// Runs the template's start command, as a machine that reboots starts its services. A failure
    /// must not keep the owner from the files, so it shows only in the sandbox's log.
    async fn rerun_start_command(
        &self,
        machine: &Machine,
        record: &SandboxRecord,
        recipe: &Recipe,
    ) {
        if recipe.starts_processes() {
            let (launcher, session) =
                (&self.host.launcher, Session::of(machine.link.clone(), record));
            let start = run_start_command(&session, recipe, launcher.timeout / 2, &|_| {});
            if let Err(error) = launcher.with_timeout(machine.vm.watching(start)).await {
                tracing::info!("after its boot: {error:#}");
            }
        }
    }
}
