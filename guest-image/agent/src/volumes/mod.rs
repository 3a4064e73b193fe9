//! Mounts volumes. A dataset is an erofs image on a device. Any other volume is a FUSE file system
//! that the agent serves, by asking the volume's server on the host.

mod client;
mod convert;
mod filesystem;
mod locks;
mod mount;
mod nodes;
mod operations;
mod waiters;

use std::sync::Arc;

use anyhow::Result;
use guest_protocol::{Level, Mount, MountSource};
use parking_lot::Mutex;
use rustix::mount::{UnmountFlags, unmount};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

pub use self::mount::{Connection, FuseMount};
use crate::boot::mount_image;
use crate::files::unfinished::keep_unfinished_files;
use crate::journal::Journal;

#[derive(Default)]
pub struct Volumes {
    mounts: Mutex<Vec<Mounted>>,
    first_mount: CancellationToken,
}

#[derive(Clone)]
struct Mounted {
    asked: Mount,
    /// A dataset has no FUSE mount.
    outcome: Result<Option<Arc<FuseMount>>, String>,
}

impl Volumes {
    /// Resolves once the guest has been given a mount.
    pub async fn first_mount(&self) {
        self.first_mount.cancelled().await;
    }

    /// Call it at each start of a VMM. No connection to a server has survived that.
    pub fn disconnect(&self) {
        for mount in self.fuse_mounts() {
            // This may be a fork, whose parent goes on with the upload.
            keep_unfinished_files(&mount.path);
            mount.disconnect();
        }
    }

    pub async fn set_mounts(&self, wanted: Vec<Mount>, journal: &Arc<Journal>) {
        let (old, journal) = (self.mounts.lock().clone(), journal.clone());
        if old.is_empty() && wanted.is_empty() {
            return;
        }
        self.first_mount.cancel();
        let replace = move || {
            let is_kept = |it: &Mounted| wanted.iter().any(|mount| it.serves_as(mount));
            old.iter().filter(|it| !is_kept(it)).for_each(Mounted::unmount);
            let keep_or_mount = |asked: &Mount| {
                let kept = old.iter().find(|it| it.serves_as(asked)).map(|it| it.outcome.clone());
                let outcome = kept.unwrap_or_else(|| mount(asked, &journal));
                let mounted = Mounted { asked: asked.clone(), outcome };
                mounted.report(&journal);
                mounted
            };
            wanted.iter().map(keep_or_mount).collect()
        };
        *self.mounts.lock() = spawn_blocking(replace).await.unwrap_or_default();
    }

    pub fn failures(&self) -> Vec<Option<String>> {
        self.mounts.lock().iter().map(|it| it.outcome.clone().err()).collect()
    }

    pub fn get(&self, index: usize) -> Option<Arc<FuseMount>> {
        self.mounts.lock().get(index)?.outcome.clone().ok()?
    }

    /// Returns once no request is under way, and keeps further ones waiting. A snapshot must have
    /// none, since a guest could not tell afterwards whether the server has carried it out.
    pub async fn hold(&self) {
        let mounts = self.fuse_mounts();
        if !mounts.is_empty() {
            mounts.iter().for_each(|mount| mount.hold());
            let _ = spawn_blocking(move || mounts.iter().for_each(|it| it.wait_until_idle())).await;
        }
    }

    /// Ends a hold after which the same VMM runs on.
    pub fn release(&self) {
        self.fuse_mounts().iter().for_each(|mount| mount.release());
    }

    fn fuse_mounts(&self) -> Vec<Arc<FuseMount>> {
        self.mounts.lock().iter().filter_map(|it| it.outcome.clone().ok()?).collect()
    }
}

impl Mounted {
    fn serves_as(&self, wanted: &Mount) -> bool {
        let is_same = |source| Mount { source, ..wanted.clone() } == self.asked;
        match (&self.outcome, wanted.source) {
            (Ok(None), source) => is_same(source),
            (Err(_), _) | (_, MountSource::Image(_)) => false,
            (Ok(Some(fuse)), _) => fuse.is_mounted() && is_same(self.asked.source),
        }
    }

    fn unmount(&self) {
        if let Ok(fuse) = &self.outcome
            && fuse.as_ref().is_none_or(|fuse| fuse.is_mounted())
        {
            fuse.iter().for_each(|fuse| fuse.set_missing(true));
            // Root in the guest may have unmounted it.
            let _ = unmount(&*self.asked.path, UnmountFlags::DETACH);
        }
    }

    fn report(&self, journal: &Journal) {
        let (is_missing, path) = (self.asked.source == MountSource::Missing, &self.asked.path);
        match &self.outcome {
            Err(why) => journal.record(Level::Error, why.clone(), &[]),
            Ok(Some(fuse)) => fuse.set_missing(is_missing),
            Ok(None) => {}
        }
        if is_missing {
            journal.record(Level::Error, format!("the volume at {path} no longer exists"), &[]);
        }
    }
}

fn mount(asked: &Mount, journal: &Arc<Journal>) -> Result<Option<Arc<FuseMount>>, String> {
    let mounted = match asked.source {
        MountSource::Image(index) => mount_image(index, &asked.path).map(|()| None),
        _ => filesystem::mount(asked, journal.clone()).map(Some),
    };
    mounted.map_err(|error| format!("no volume can be mounted at {}: {error:#}", asked.path))
}
