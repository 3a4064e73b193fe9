//! A running VM, with the link to its agent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use guest_protocol::{Root, Wake};
use sandboxd_jail::StoppedSlot;
use sandboxd_runtime::Vm;
use sandboxd_snapshot::{Defaults, Manifest, Template, TierFile};
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use crate::control::Control;
use crate::identity::{Identity, unix_nanos};
use crate::link::Link;
use crate::script::Session;

const WAKE_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// Dropping this cuts the link and then kills the VM.
#[derive(Debug)]
pub struct Machine {
    pub link: Link,
    cut_link: DropGuard,
    pub vm: Vm,
    /// Keeps the files that the VM maps from being evicted from their tier.
    pub(crate) mapped: Vec<Arc<TierFile>>,
}

impl Machine {
    /// For a VM that has its identity already, or is not a clone.
    pub fn new(vm: Vm) -> Self {
        let (link, cut_link) = Link::new(vm.jailed.namespace().clone());
        Self { link, cut_link, vm, mapped: Vec::new() }
    }

    pub async fn control(&self) -> Result<Control> {
        self.vm.watching(Control::connect(&self.link)).await
    }

    /// Connects to the agent of a guest that is booting.
    pub async fn wait_for_agent(&self) -> Result<Control> {
        let connect = async {
            let mut wait = CONNECT_INTERVAL;
            loop {
                // Each attempt is a new one, because TCP's own retries soon come seconds apart.
                match timeout(wait, Control::connect(&self.link)).await {
                    Ok(Ok(control)) => return Ok(control),
                    Ok(Err(_)) => sleep(CONNECT_INTERVAL).await,
                    Err(_) => wait += wait / 20,
                }
            }
        };
        self.vm.watching(connect).await
    }

    /// Has a guest that has booted, or that was saved for images, mount the template's layers. Its
    /// VMM must have mapped them.
    pub async fn complete_root(&self, control: &mut Control, template: &Template) -> Result<()> {
        let Manifest { layer_device_mib, is_image, defaults, .. } = &template.manifest;
        let partitions = match layer_device_mib {
            Some(_) => template.layer_lengths()?,
            None if *is_image => Vec::new(),
            None => return Ok(()),
        };
        let root = Root { partitions, is_image: *is_image, workdir: defaults.workdir.clone() };
        self.vm.watching(control.complete_root(&root)).await.context("mounting the guest's root")
    }

    /// Lets the guest run again after a snapshot, however far that got. It fails if the VM can't be
    /// made to run, and otherwise says whether the agent has answered. Cancelling it may leave the
    /// VM paused.
    pub async fn unpause(&self) -> Result<bool> {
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
        drop(self.cut_link);
        self.vm.jailed.stop().await
    }

    /// Gives the guest a random identity, for running our own scripts. That ends the streams of any
    /// earlier session.
    pub async fn session(&self, control: &mut Control, defaults: &Defaults) -> Result<Session> {
        let identity = Identity::random();
        let token = identity.access_token.clone().unwrap_or_default();
        self.vm.watching(control.identify(&identity.into_message(defaults)?)).await?;
        Ok(Session { link: self.link.clone(), token })
    }
}
