//! Gets other nodes' artifacts, through the pager.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sandboxd_snapshot::{Layout, files};
use sandboxd_store::{Artifact, FileRecord};
use tokio::time::{Instant, sleep};

use super::ArtifactExchange;
use super::describe::note;
use crate::chunk::Index;
use crate::pager::{Entry, Request};

/// How long to wait for a replica to describe an artifact that it has just made.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait while no chunk comes. A caller may be waiting too.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_SOURCES: usize = 3;

/// In an error's chain, this says why an artifact can't be had.
#[derive(Debug, thiserror::Error)]
pub enum Missing {
    #[error("{0} was on a node that has been removed, and had not reached the bucket")]
    Gone(String),
    #[error("{0} has not reached the bucket, and is only on the node {1}, which is down")]
    Stranded(String, String),
    #[error("{0} can't be fetched just now")]
    Unreachable(String),
}

/// Another node's artifact, whose files can be read here.
#[derive(Debug)]
pub struct RemoteArtifact {
    pub artifact: Artifact,
    pub folder: PathBuf,
    files: Vec<Entry>,
}

impl RemoteArtifact {
    pub fn file_id(&self, path: &Path) -> Option<&str> {
        self.files.iter().find(|file| path == file.path.as_str()).map(|file| file.id.as_str())
    }
}

impl ArtifactExchange {
    /// Registers this node as a replica of an artifact, and has the pager show its files. Only the
    /// small ones are fetched now.
    pub async fn open_remote(&self, id: &str) -> Result<RemoteArtifact> {
        ensure!(self.store.add_replica(id, false).await?, Missing::Gone(id.into()));
        let (late, mut delay) = (Instant::now() + DESCRIBE_TIMEOUT, Duration::from_millis(10));
        let (artifact, nodes) = loop {
            let (artifact, nodes) = self.sources(id).await?;
            if artifact.is_described {
                break (artifact, nodes);
            }
            ensure!(Instant::now() < late, Missing::Unreachable(id.into()));
            sleep(delay).await;
            delay = (delay * 2).min(Duration::from_millis(500));
        };
        let files = self.store.files(id).await?.into_iter().map(entry).collect();
        let remote = RemoteArtifact { artifact, folder: self.mount.join(id), files };
        if let (Some(device), None) = (&self.device, &remote.artifact.snapshot_of) {
            let ids = Vec::from_iter(remote.files.iter().map(|file| file.id.clone()));
            if let Err(error) = device.attach(&ids).await {
                tracing::warn!("{id} is fetched, and not mapped from the shared device: {error:#}");
            }
        }
        self.show(&remote, nodes).await?;
        let is_small = |file: &&Entry| {
            !file.path.starts_with("packs/")
                && Index::decode(&file.id, &file.index).is_ok_and(|index| index.bytes <= 1 << 20)
        };
        self.fetch(id, remote.files.iter().filter(is_small)).await?;
        Ok(remote)
    }

    /// The artifact as it is now, and the addresses of some nodes that have it.
    async fn sources(&self, id: &str) -> Result<(Artifact, Vec<String>)> {
        // A replica drops an artifact only once it is durable, so the two are read in this order.
        let mut replicas = self.store.replicas(id).await?;
        replicas.retain(|replica| replica.node != self.store.node());
        let artifact = self.store.artifact(id).await?.ok_or_else(|| Missing::Gone(id.into()))?;
        let up = replicas.iter().rev().filter(|replica| replica.is_up).take(MAX_SOURCES);
        let mut nodes: Vec<_> = up.map(|replica| replica.address.clone()).collect();
        if nodes.is_empty() && !artifact.is_durable {
            return Err(anyhow!(match replicas.pop() {
                Some(replica) => Missing::Stranded(id.into(), replica.node),
                None => Missing::Gone(id.into()),
            }));
        }
        if let Some(upstream) = self.store.upstream_replica(id).await? {
            nodes.retain(|address| *address != upstream);
            nodes.insert(0, upstream);
        }
        Ok((artifact, nodes))
    }

    async fn show(&self, remote: &RemoteArtifact, nodes: Vec<String>) -> Result<()> {
        self.pager.ensure().await?;
        let (view, files) = (remote.artifact.id.clone(), remote.files.clone());
        self.pager.call(&Request::Show { view, files, nodes }).await.map(drop)
    }

    async fn fetch(&self, id: &str, files: impl Iterator<Item = &Entry>) -> Result<()> {
        let request = Request::Fetch {
            files: files.map(|it| it.id.clone()).collect(),
            time_limit: CHUNK_TIMEOUT,
        };
        self.pager.call(&request).await.map(drop).context(Missing::Unreachable(id.into()))
    }

    /// Returns a file that reads as the guest's memory. The snapshot's template must be on this
    /// node, or open remotely.
    pub async fn image(&self, remote: &RemoteArtifact, layout: Layout) -> Result<PathBuf> {
        let Artifact { id, snapshot_of, .. } = &remote.artifact;
        if let Some(image) = self.shared_image(id).filter(|image| image.exists()) {
            return Ok(image);
        }
        let (_, build) = snapshot_of.as_ref().context("it is no snapshot")?;
        let base = self.store.files(build).await?.into_iter().find(|it| it.path == files::MEMORY);
        let pack = |path: &String| {
            let found = remote.files.iter().find(|file| file.path == *path);
            found.map(|file| file.id.clone()).with_context(|| format!("{path} is missing"))
        };
        let name = format!("{id}.image");
        let request = Request::ShowImage {
            name: name.clone(),
            base: entry(base.context("its template has no memory")?),
            packs: layout.packs.iter().map(pack).collect::<Result<_>>()?,
            patches: layout.patches,
        };
        self.pager.call(&request).await.map(|_| self.mount.join(name))
    }

    /// Fetches all of an artifact, and returns where each of its files lies, whole and synced.
    /// After a failure, another call goes on from there.
    pub async fn fetch_all(&self, remote: &RemoteArtifact) -> Result<Vec<(String, PathBuf)>> {
        // Even if no source is found, those that it had may do, such as the shared pool.
        let found = self.sources(&remote.artifact.id).await;
        if let Ok((_, nodes)) = &found {
            self.show(remote, nodes.clone()).await?;
        }
        if let Err(error) = self.fetch(&remote.artifact.id, remote.files.iter()).await {
            return Err(found.err().unwrap_or(error));
        }
        let (file_store, known, entries) =
            (self.file_store.clone(), self.known.clone(), remote.files.clone());
        let seal = move |entry: &Entry| {
            let path = file_store.path(&entry.id, "");
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(files::mode(entry.path.as_ref())))?;
            note(&file_store, &known, &file, &entry.index)?;
            anyhow::Ok((entry.path.clone(), path))
        };
        tokio::task::spawn_blocking(move || entries.iter().map(seal).collect()).await?
    }

    /// Stops showing all other remote artifacts.
    pub async fn close_all_but(&self, ids: Vec<String>) -> Result<()> {
        self.pager.call(&Request::Keep(ids)).await.map(drop)
    }
}

fn entry(FileRecord { path, id, chunks, folder, .. }: FileRecord) -> Entry {
    Entry { path, id, index: chunks, folder }
}
