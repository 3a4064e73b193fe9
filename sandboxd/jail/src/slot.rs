//! The parts of a slot that outlive each sandbox: its number, and the uid, cgroup, network
//! namespace and folder that go with it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sandboxd_net::Namespace;

use crate::cgroup::{Cgroup, POLL_INTERVAL};
use crate::handle::Handles;

const LEASE_FILE: &str = "lease";
const SWAP_FILE: &str = "swap";
const SOCKET_TIMEOUT: Duration = Duration::from_millis(500);

/// Identifies one use of one slot. After a daemon restart, it distinguishes a sandbox's own VMM
/// from a later one in the same slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    pub slot: u32,
    pub id: String,
}

pub fn lease_in(folder: &Path) -> Option<String> {
    fs::read_to_string(folder.join(LEASE_FILE)).ok()
}

/// The parts of a slot that have names on the host. They can be found, and removed, after a crash.
#[derive(Clone, Debug)]
pub struct SlotResources {
    pub index: u32,
    pub uid: u32,
    pub folder: PathBuf,
    pub cgroup: Cgroup,
    pub handles: Handles,
}

impl SlotResources {
    /// The part of the slot's folder that is mounted in the jail.
    pub fn vm_folder(&self) -> PathBuf {
        self.folder.join("vm")
    }

    /// Where the memory of a sleeping guest is kept. The jail can't reach it.
    pub fn swap_file(&self) -> PathBuf {
        self.folder.join(SWAP_FILE)
    }

    /// Calls `open` with a path to the VMM's control socket. The path goes through `/proc/self/fd`,
    /// because the real one may be too long for a socket address.
    pub fn with_control_path<T>(&self, open: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.folder)?;
        open(&format!("/proc/self/fd/{}/control.sock", folder.as_raw_fd()))
    }

    /// Creates the slot's empty folder with a new lease. Blocks until both are synced, because
    /// after a power cut only the lease says which sandbox the disk belongs to.
    pub fn new_lease(&self) -> Result<Lease> {
        let id = uuid::Uuid::new_v4().simple().to_string();
        let sync = |name| File::open(self.folder.join(name))?.sync_all();
        fs::create_dir(&self.folder)
            .and_then(|()| crate::create_open_dir(&self.vm_folder()))
            .and_then(|()| fs::write(self.folder.join(LEASE_FILE), &id))
            .and_then(|()| [LEASE_FILE, ".", ".."].into_iter().try_for_each(sync))
            .with_context(|| format!("creating {}", self.folder.display()))?;
        Ok(Lease { slot: self.index, id })
    }

    pub fn lease(&self) -> Option<Lease> {
        Some(Lease { slot: self.index, id: lease_in(&self.folder)? })
    }

    /// Kills every process in the slot and removes its folder.
    pub async fn empty(&self) -> Result<()> {
        self.cgroup.empty().await?;
        self.handles.reset(&self.cgroup).await?;
        match tokio::fs::remove_dir_all(&self.folder).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("removing {}", self.folder.display()))
            }
            _ => Ok(()),
        }
    }

    pub async fn remove(&self) -> Result<()> {
        self.empty().await?;
        self.cgroup.destroy().await
    }
}

#[derive(Clone, Debug)]
pub struct Slot {
    pub resources: SlotResources,
    pub namespace: Arc<Namespace>,
}

impl Slot {
    /// Prepares the slot for reuse. Fails if anything of the previous sandbox is left.
    pub async fn clean(&self) -> Result<()> {
        self.resources.empty().await?;
        let cgroup = self.resources.cgroup.clone();
        // A container may have left thousands of cgroups.
        tokio::task::spawn_blocking(move || cgroup.remove_children())
            .await?
            .context("removing its container's cgroups")?;
        self.resources.cgroup.reset_counters()?;
        self.resources.cgroup.thaw()?;
        self.namespace.hold_probes(false)?;
        ensure!(
            !self.namespace.has_fragments()?,
            "an IP fragment from its previous sandbox is still queued"
        );
        // A closed socket with unsent data would send it to the next guest, which has the same
        // address as the last.
        let started = Instant::now();
        while self.namespace.has_sockets()? {
            if started.elapsed() > SOCKET_TIMEOUT {
                bail!("a connection of its previous sandbox is still open");
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
