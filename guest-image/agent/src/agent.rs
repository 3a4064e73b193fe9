//! The state that all requests share.

use std::fs::File;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use guest_protocol::container::Size;
use guest_protocol::{GATEWAY_IP, Identity, Level, PARTITIONS_PARAMETER, Root, SYSTEMD_PARAMETER};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::boot::{Disk, PendingRoot, adapt_image, has_parameter};
use crate::error::{Code, Error};
use crate::files::Watchers;
use crate::identity::{Names, Random, set_clock};
use crate::idle::Trimmer;
use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::pmem::QemuPmem;
use crate::process::{Processes, Systemd};
use crate::quiesce::Quiescer;
use crate::volumes::Volumes;

pub enum Platform {
    Vm(Disk, PendingRoot),
    Container(Size),
}

/// The state that the agent has only in a VM, where it manages the kernel too.
pub struct Vm {
    random: Random,
    pmem: Vec<QemuPmem>,
    pub quiescer: Quiescer,
    pub trimmer: Trimmer,
    pub upper: File,
    pub volumes: Volumes,
}

pub struct Agent {
    identity: Mutex<Option<Arc<Identity>>>,
    pending_root: Mutex<Option<PendingRoot>>,
    /// Set once the root is mounted.
    names: OnceLock<Names>,
    /// Cancelling this closes the connections that the host has made to envd.
    host_connections: Mutex<CancellationToken>,
    pub vm: Option<Vm>,
    /// None unless the template asks for it.
    pub systemd: Option<Systemd>,
    pub journal: Arc<Journal>,
    pub metrics: Metrics,
    pub processes: Processes,
    pub watchers: Watchers,
}

impl Agent {
    pub fn new(platform: Platform) -> Result<Self> {
        let (vm, root, size) = match platform {
            Platform::Vm(Disk { barrier, upper }, root) => {
                let (random, pmem) = (Random::open()?, QemuPmem::find_all()?);
                let (quiescer, trimmer) = (Quiescer::new(barrier)?, Trimmer::new()?);
                let volumes = Volumes::default();
                (Some(Vm { random, pmem, quiescer, trimmer, upper, volumes }), Some(root), None)
            }
            Platform::Container(size) => (None, None, Some(size)),
        };
        let agent = Self {
            identity: Mutex::default(),
            pending_root: root.into(),
            names: OnceLock::new(),
            host_connections: Mutex::default(),
            vm,
            systemd: has_parameter(SYSTEMD_PARAMETER).then(Systemd::default),
            journal: Arc::default(),
            metrics: Metrics::new(size),
            processes: Processes::default(),
            watchers: Watchers::default(),
        };
        if !has_parameter(PARTITIONS_PARAMETER) {
            agent.enter_root(&[])?;
        }
        Ok(agent)
    }

    fn enter_root(&self, partitions: &[u64]) -> Result<()> {
        let names = match self.pending_root.lock().take() {
            Some(root) => root.enter(partitions).and_then(|()| Names::in_memory())?,
            None => Names::on_disk(),
        };
        self.names.set(names).ok().context("the root is mounted already")
    }

    pub fn complete_root(&self, Root { partitions, is_image, workdir }: Root) -> Result<()> {
        if !partitions.is_empty() {
            self.enter_root(&partitions)?;
        }
        // A sandbox must boot even if its disk is full.
        if is_image && let Err(error) = adapt_image(workdir.as_deref()) {
            eprintln!("adapting the image: {error}");
        }
        Ok(())
    }

    /// Until the daemon has sent an identity there is no token to check, so envd serves nobody.
    pub fn identity(&self) -> Result<Arc<Identity>, Error> {
        let identity = self.identity.lock().clone();
        identity.ok_or_else(|| Error::new(Code::Unavailable, "the sandbox is still starting"))
    }

    /// Returns a token that is cancelled when a connection from `peer` must be closed.
    pub fn lifetime_of(&self, peer: IpAddr) -> CancellationToken {
        if peer == GATEWAY_IP {
            self.host_connections.lock().clone()
        } else {
            CancellationToken::new()
        }
    }

    /// Applies the identity that the daemon sends after each boot or restore. A new hostname means
    /// a new sandbox, so the journal, the metrics and the ended commands are then cleared.
    pub fn apply_identity(&self, identity: Identity) -> Result<()> {
        if let Some(vm) = &self.vm {
            set_clock(identity.unix_nanos)?;
            vm.random.reseed(identity.entropy)?;
        }
        // The host's ends of these connections were lost with the previous VMM. If they stayed
        // open, a command would wait forever for its output to be read.
        std::mem::take(&mut *self.host_connections.lock()).cancel();
        if !self.identity().is_ok_and(|own| own.hostname == identity.hostname) {
            self.names.get().map(|names| names.set(&identity)).transpose()?;
            self.journal.clear();
            self.metrics.clear();
            self.processes.forget_ended();
        }
        if let Some(reason) = &identity.boot_reason {
            self.journal.record(
                Level::Warn,
                format!("sandbox booted from its disk: {reason}"),
                &[],
            );
        }
        for device in self.vm.iter().flat_map(|vm| &vm.pmem) {
            if let Err(error) = device.fail_flushes() {
                self.journal.record(Level::Warn, format!("a reboot may hang: pmem: {error}"), &[]);
            }
        }
        *self.identity.lock() = Some(Arc::new(identity));
        Ok(())
    }
}
