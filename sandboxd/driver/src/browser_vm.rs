//! Runs each browser in a VM of its own, which is a clone of the browsers' template. It is not
//! connected to the egress process, so its only ways out are the sockets that its sandboxes lend it.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use browser_pool::vm::{Budgets, Relay};
use browser_pool::{Chromium, Instance, Runtime, Settings};
use parking_lot::Mutex;
use sandboxd_common::Stopwatch;
use sandboxd_governor::{Governed, Governor};
use sandboxd_machine::{Identity, Machine};
use sandboxd_net::channel::Channel;
use sandboxd_templates::Templates;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

#[derive(Debug)]
pub struct BrowserVms {
    pub settings: Settings,
    pub templates: Arc<Templates>,
    pub governor: Arc<Governor>,
    pub budgets: Budgets,
}

#[derive(Debug)]
struct BrowserVm {
    pid: u32,
    /// None once it has been removed.
    running: Mutex<Option<Running>>,
    ended: CancellationToken,
}

#[derive(Debug)]
struct Running {
    relay: JoinHandle<()>,
    _governed: Governed,
    machine: Arc<Machine>,
}

#[async_trait]
impl Runtime for BrowserVms {
    async fn prepare(&self, chromium: &Chromium) -> Result<()> {
        Ok(self.templates.for_browsers(chromium, self.settings).await.map(drop)?)
    }

    async fn start(&self, team: &str, chromium: &Chromium) -> Result<(Box<dyn Instance>, Channel)> {
        let (launcher, loaded) =
            (&self.templates.launcher, self.templates.for_browsers(chromium, self.settings).await?);
        let start = async {
            let spec = self.templates.clone_spec(&loaded)?;
            let clone = launcher.start(&spec, &mut Stopwatch::start()).await?;
            let machine =
                clone.identify(Identity::random(), &loaded.template.manifest.defaults).await?;
            let opened = machine
                .vm
                .watching(Relay::open(Arc::new(machine.link.clone()), self.budgets.of(team)))
                .await?;
            Ok((Arc::new(machine), opened))
        };
        let (machine, (relay, channel)) =
            launcher.with_timeout(start).await.context("starting its VM")?;
        let (pid, ended, watched) =
            (machine.vm.jailed.pid(), CancellationToken::new(), machine.clone());
        let guard = ended.clone().drop_guard();
        let relay = async move {
            tokio::select! {
                () = relay.run() => {}
                why = watched.vm.jailed.exited() => tracing::warn!("its VMM {why}"),
            }
            drop(guard);
        };
        let relay =
            tokio::spawn(relay.instrument(tracing::info_span!(parent: None, "browser", pid)));
        let running =
            Running { relay, _governed: self.governor.govern_browser(&machine, team), machine };
        Ok((Box::new(BrowserVm { pid, running: Some(running).into(), ended }), channel))
    }
}

#[async_trait]
impl Instance for BrowserVm {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn memory_bytes(&self) -> u64 {
        self.running.lock().as_ref().map_or(0, |it| it.machine.vm.jailed.meter().held_bytes())
    }

    fn set_cpu_weight(&self, count: u32) -> Result<()> {
        self.running.lock().as_ref().map_or(Ok(()), |it| it.machine.vm.jailed.set_cpu_weight(count))
    }

    async fn exited(&self) {
        self.ended.cancelled().await;
    }

    async fn remove(&self) {
        let Some(mut running) = self.running.lock().take() else { return };
        // Its sockets must close before its slot is given back.
        running.relay.abort();
        let _ = (&mut running.relay).await;
    }
}
