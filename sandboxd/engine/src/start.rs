//! Gets a sandbox a VM: a standby or a new clone, with the sandbox's identity and its way out.

use std::sync::Arc;

use anyhow::Context;
use sandboxd_net::Namespace;
use sandboxd_net::egress::{Attachment, Rules};
use sandboxd_runtime::State;
use sandboxd_snapshot::Recipe;
use sandboxd_store::{Base, SandboxRecord};

use crate::guest::Session;
use crate::machine::{Machine, Nameless, Persona};
use crate::metrics::Stopwatch;
use crate::sandbox::rules;
use crate::seed::Seed;
use crate::templates::run_start_command;
use crate::{Engine, Error};

const BOOT: &str = "boot";

#[derive(Debug)]
pub struct Started {
    pub machine: Machine,
    pub egress: Option<Attachment>,
    /// For the metrics.
    pub kind: &'static str,
}

impl Engine {
    /// Brings `record` up to date with the VM. Saving it is up to the caller. `fault` is what ended
    /// its last VM, if that was not its owner's doing.
    pub(crate) async fn start(
        self: &Arc<Self>,
        seed: &Seed,
        record: &mut SandboxRecord,
        fault: Option<&str>,
        watch: &mut Stopwatch,
    ) -> Result<Started, Error> {
        let (started, is_mapped) = self.launch(seed, record, fault, watch).await?;
        watch.lap("identity");
        let (manifest, lease) = (&seed.template().manifest, started.machine.vm.jailed.lease());
        (record.slot, record.lease) = (lease.slot, lease.id.clone());
        record.build_id = seed.build_id().to_owned();
        record.hypervisor = started.machine.vm.runtime().into();
        record.envd_version = manifest.agent.envd_version.clone();
        record.disk_mib = manifest.shape.disk_mib;
        if let Seed::Snapshot(saved, _) = seed {
            record.base =
                Some(Base { snapshot: saved.snapshot.id.clone(), is_own: false, is_mapped });
        }
        Ok(started)
    }

    async fn launch(
        self: &Arc<Self>,
        seed: &Seed,
        record: &SandboxRecord,
        fault: Option<&str>,
        watch: &mut Stopwatch,
    ) -> Result<(Started, bool), Error> {
        let rules = rules(&record.network)?;
        // Above all, the host must never mount a disk whose blocks a guest has written.
        let saved_by = &seed.template().manifest.hypervisor;
        if saved_by.isolation() != self.hypervisor().isolation() {
            return Err(Error::Conflict(format!(
                "it was saved on the runtime {}, and nothing moves between containers and VMs; it \
                 was left as it is",
                saved_by.name
            )));
        }
        let hand_out = async |clone: Nameless, kind| {
            let boot_reason = fault.filter(|_| kind == BOOT).map(Into::into);
            let persona = Persona { boot_reason, ..persona(record) };
            let namespace = clone.jailed().namespace().clone();
            let identify = clone.identify(persona, &seed.template().manifest.defaults);
            let attach = async {
                // The guest gets its call first, and works on it meanwhile.
                tokio::task::yield_now().await;
                self.attach(&namespace, &rules).await
            };
            let (machine, egress) = tokio::join!(identify, attach);
            anyhow::Ok(Started { machine: machine?, egress, kind })
        };
        watch.lap("admit");
        if let Seed::Template(served) = seed
            && let Some(standby) = served.standbys.take()
        {
            match self.cloner.in_time(hand_out(standby, "standby")).await {
                Ok(started) => return Ok((started, false)),
                Err(error) => {
                    tracing::warn!("a standby failed, so a new clone takes its place: {error:#}")
                }
            }
        }
        let turn = self.admission.turn().await?;
        watch.lap("queue");
        let origin = self.origin(seed).await?;
        let is_mapped = matches!(origin.state, State::Saved(_))
            && (origin.extents.is_some()
                || matches!(seed, Seed::Snapshot(saved, way) if saved.image.is_some() || self.maps_image(*way)));
        let kind = match origin.state {
            State::Template => "on_demand",
            State::Saved(_) if matches!(seed, Seed::Snapshot(saved, _) if saved.image.is_some()) => {
                "remote_snapshot"
            }
            State::Saved(_) if is_mapped => "mapped_snapshot",
            State::Saved(_) => "copied_snapshot",
            State::Off => BOOT,
        };
        let restored = self
            .cloner
            .in_time(async { hand_out(self.cloner.restore(&origin, watch).await?, kind).await });
        let started = restored.await.context("starting the sandbox")?;
        drop(turn);
        if kind == BOOT && fault.is_some() {
            self.restart_service(&started.machine, record, &seed.template().manifest.recipe).await;
        }
        Ok((started, is_mapped))
    }

    /// Runs the template's start command, as a machine that reboots starts its services. A failure
    /// must not keep the owner from the files, so it shows only in the sandbox's log.
    async fn restart_service(&self, machine: &Machine, record: &SandboxRecord, recipe: &Recipe) {
        if recipe.start.is_some() {
            let session = Session::of(machine.link.clone(), record);
            let start = run_start_command(&session, recipe, self.cloner.timeout / 2, &|_| {});
            if let Err(error) = self.cloner.in_time(machine.vm.watching(start)).await {
                tracing::info!("after its boot: {error:#}");
            }
        }
    }

    /// A sandbox starts even if this fails, and its task tries again.
    pub(crate) async fn attach(&self, namespace: &Namespace, rules: &Rules) -> Option<Attachment> {
        let attached = self.egress.attach(namespace, rules).await;
        attached.inspect_err(|error| tracing::warn!("connecting egress: {error}")).ok()
    }
}

fn persona(record: &SandboxRecord) -> Persona {
    let ours = [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", &*record.id),
        ("E2B_TEMPLATE_ID", &record.template_id),
    ];
    let mut env = Persona::common_env();
    env.extend(ours.map(|(name, value)| (name.to_owned(), value.to_owned())));
    env.extend(record.env.clone());
    Persona {
        hostname: record.id.clone(),
        access_token: record.access_token.clone(),
        env,
        boot_reason: None,
    }
}
