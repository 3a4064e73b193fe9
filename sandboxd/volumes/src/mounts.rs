//! Connects a guest's mounts to their servers, and again whenever a connection ends.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use guest_protocol::{Mount, MountSource};
use sandboxd_common::{Error, Result};
use sandboxd_machine::{Control, Link, Machine};
use sandboxd_net::channel::Channel;
use sandboxd_snapshot::Manifest;
use sandboxd_store::{SandboxRecord, VolumeMount};
use sandboxd_volume_server::{Order, Outcome};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::servers::{Servers, Source, outcome};
use crate::state::Volumes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest can close its connections, so it gets new ones no more often than this.
const LEAST_INTERVAL: Duration = Duration::from_secs(1);

/// What one VM of a sandbox is to mount.
#[derive(Debug, Default)]
pub struct Plan {
    pub mounts: Vec<Mount>,
    /// For those that have a server.
    served: Vec<Served>,
}

#[derive(Debug)]
struct Served {
    index: usize,
    source: Source,
    /// Tells its server which session it replaces.
    name: String,
    is_writable: bool,
}

/// Keeps a VM's mounts connected. Dropping it leaves their connections as they are: a server closes
/// those when the VMM has ended.
#[derive(Debug, Default)]
pub struct Mounts(JoinSet<()>);

impl Mounts {
    /// How many TCP connections to the guest they keep open.
    pub fn connections(&mut self) -> usize {
        while self.0.try_join_next().is_some() {}
        2 * self.0.len()
    }
}

struct Keeper {
    servers: Arc<Servers>,
    served: Served,
    link: Link,
    vmm: Arc<OwnedFd>,
}

impl Volumes {
    /// A VM that `only_reads` a paused sandbox's files gets read-only mounts of its own.
    pub async fn plan(
        &self,
        record: &SandboxRecord,
        manifest: &Manifest,
        only_reads: bool,
    ) -> Result<Plan> {
        if !record.spec.volumes.is_empty() && !manifest.mounts_volumes() {
            return Err(Error::Conflict(
                "the snapshot is from a release that had no volumes; build a template from it to \
                 mount one"
                    .into(),
            ));
        }
        let mut plan = Plan::default();
        for (index, asked) in record.spec.volumes.iter().enumerate() {
            let device = asked.id.as_ref().and_then(|id| manifest.device_of_dataset(id));
            let source = match device {
                Some(device) => MountSource::Image(device.try_into().context("too many devices")?),
                None => match self.served(record, index, only_reads).await? {
                    Some(served) => {
                        plan.served.push(served);
                        MountSource::Server
                    }
                    None => MountSource::Missing,
                },
            };
            let (id, path) = (asked.id.as_ref().unwrap_or(&asked.name).clone(), asked.path.clone());
            let is_read_only = asked.is_read_only || only_reads;
            plan.mounts.push(Mount { id, path, is_read_only, source });
        }
        Ok(plan)
    }

    /// Returns none if the sandbox may no longer have it.
    async fn served(
        &self,
        record: &SandboxRecord,
        index: usize,
        only_reads: bool,
    ) -> Result<Option<Served>> {
        let VolumeMount { name, id, is_read_only, .. } = &record.spec.volumes[index];
        let found = match id {
            Some(id) => {
                let volume = self.store.volume(id).await?;
                volume.map(|it| (Source::Volume(it.id), !it.is_frozen))
            }
            None => {
                let folder = self.host_folder(&record.team, name).await?;
                folder.map(|it| (Source::HostFolder(it.clone(), record.team.clone()), it.writable))
            }
        };
        let name = format!("{} {index}{}", record.id, if only_reads { " reader" } else { "" });
        Ok(found.map(|(source, is_writable)| {
            let is_writable = is_writable && !is_read_only && !only_reads;
            Served { index, source, name, is_writable }
        }))
    }

    /// Call it once the guest has its identity. A new sandbox fails unless all its mounts work. Any
    /// other starts all the same, so that its owner can reach its own files.
    pub async fn connect(&self, plan: Plan, machine: &Machine, is_new: bool) -> Result<Mounts> {
        if is_new && !plan.mounts.is_empty() {
            if let Some(gone) = plan.mounts.iter().find(|it| it.source == MountSource::Missing) {
                return Err(Error::NotFound(format!("the volume for {} is gone", gone.path)));
            }
            let failures = machine.vm.watching(machine.control().await?.mount_failures()).await?;
            if let Some(why) = failures.into_iter().flatten().next() {
                return Err(Error::Invalid(why));
            }
        }
        let mut mounts = Mounts::default();
        for keeper in self.keepers(plan.served, machine)? {
            let session = match keeper.connect().await {
                Err(error) if is_new => return Err(error.context("mounting a volume").into()),
                session => session,
            };
            mounts.0.spawn(keeper.keep_connected(session));
        }
        Ok(mounts)
    }

    /// For a VM that an earlier daemon has started. Its connections may have lasted.
    pub async fn adopt(&self, record: &SandboxRecord, machine: &Machine) -> Mounts {
        let (mut mounts, mut all) = (Mounts::default(), Vec::new());
        for index in 0..record.spec.volumes.len() {
            match self.served(record, index, false).await {
                Ok(served) => all.extend(served),
                Err(error) => tracing::warn!(id = record.id, "finding its volume: {error}"),
            }
        }
        for keeper in self.keepers(all, machine).unwrap_or_default() {
            mounts.0.spawn(async move {
                let session = keeper.watch().await;
                keeper.keep_connected(session.map(Some)).await;
            });
        }
        mounts
    }

    fn keepers(&self, all: Vec<Served>, machine: &Machine) -> anyhow::Result<Vec<Keeper>> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let vmm = Arc::new(machine.vm.jailed.pidfd()?);
        let keeper = |served| {
            let (servers, link) = (self.servers.clone(), machine.link.clone());
            Keeper { servers, served, link, vmm: vmm.clone() }
        };
        Ok(all.into_iter().map(keeper).collect())
    }
}

impl Keeper {
    /// Returns where the server says that the session has ended, or none if the guest has no such
    /// mount.
    async fn connect(&self) -> anyhow::Result<Option<Channel>> {
        let Served { index, source, name, is_writable } = &self.served;
        let sockets =
            self.link.timeout(CONNECT_TIMEOUT, Control::connect_mount(&self.link, *index));
        let Some([requests, recalls]) = sockets.await.context("the guest did not answer")?? else {
            return Ok(None);
        };
        let order = Order::Serve { name: name.clone(), is_writable: *is_writable };
        let fds = [requests.as_fd(), recalls.as_fd(), self.vmm.as_fd()];
        self.servers.order(source, &order, &fds).await.map(Some)
    }

    /// Returns where the server says that it has no session of this name any more.
    async fn watch(&self) -> anyhow::Result<Channel> {
        let watch = Order::Watch { name: self.served.name.clone() };
        self.servers.order(&self.served.source, &watch, &[]).await
    }

    async fn keep_connected(self, mut session: anyhow::Result<Option<Channel>>) {
        let keep = async {
            let (mut was_failing, mut last_attempt) = (false, None::<Instant>);
            loop {
                let ended = match session {
                    Ok(Some(channel)) => outcome(&channel).await,
                    Ok(None) => return,
                    Err(error) => Err(error),
                };
                if let Some(error) = ended.as_ref().err().filter(|_| !was_failing) {
                    tracing::warn!("connecting the mount {} again: {error:#}", self.served.name);
                }
                was_failing = ended.is_err();
                // During a rollback, a sandbox has two VMs. This one is about to be stopped, unless
                // the other fails.
                if let Ok(Outcome::Replaced) = ended {
                    sleep(LEAST_INTERVAL).await;
                    session = self.watch().await.map(Some);
                    continue;
                }
                let since = last_attempt.map_or(LEAST_INTERVAL, |at| at.elapsed());
                sleep(LEAST_INTERVAL.saturating_sub(since)).await;
                last_attempt = Some(Instant::now());
                session = self.connect().await;
            }
        };
        tokio::select! {
            biased;
            () = self.link.ended() => {}
            () = keep => {}
        }
    }
}
