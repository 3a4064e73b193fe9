//! Gets other nodes' artifacts, through the pager.

use std::fs::{File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sandboxd_snapshot::{Layout, files};
use sandboxd_store::{Artifact, FileRecord};
use tokio::time::{Instant, sleep};

use crate::ArtifactExchange;
use crate::chunk::Index;
use crate::describe::note;
use crate::pager::{Entry, Order};

/// For a holder that is up to describe what it has just made.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(30);
/// For one chunk, while a caller may be waiting.
const TIMEOUT: Duration = Duration::from_secs(8);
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

impl ArtifactExchange {
    /// Takes hold of an artifact, and shows its files. Only its small ones are fetched.
    pub async fn visit(&self, id: &str) -> Result<RemoteArtifact> {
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
        let visit = RemoteArtifact { artifact, folder: self.mount.join(id), files };
        self.show(&visit, nodes).await?;
        let is_small = |file: &&Entry| {
            !file.path.starts_with("packs/")
                && Index::decode(&file.id, &file.index).is_ok_and(|index| index.bytes <= 1 << 20)
        };
        self.fetch(id, visit.files.iter().filter(is_small)).await?;
        Ok(visit)
    }

    /// The artifact as it is now, and the addresses of some nodes that have it.
    async fn sources(&self, id: &str) -> Result<(Artifact, Vec<String>)> {
        // A holder lets go only of what is durable by then, so they are read in this order.
        let mut replicas = self.store.replicas(id).await?;
        replicas.retain(|replica| replica.node != self.store.node());
        let artifact = self.store.artifact(id).await?.ok_or_else(|| Missing::Gone(id.into()))?;
        // The latest come first, so that an artifact that many want spreads as a tree.
        let up = replicas.iter().rev().filter(|replica| replica.is_up).take(MAX_SOURCES);
        let nodes: Vec<_> = up.map(|replica| replica.address.clone()).collect();
        if nodes.is_empty() && !artifact.is_durable {
            return Err(anyhow!(match replicas.pop() {
                Some(replica) => Missing::Stranded(id.into(), replica.node),
                None => Missing::Gone(id.into()),
            }));
        }
        Ok((artifact, nodes))
    }

    async fn show(&self, visit: &RemoteArtifact, nodes: Vec<String>) -> Result<()> {
        self.pager.ensure().await?;
        let (view, files) = (visit.artifact.id.clone(), visit.files.clone());
        self.pager.call(&Order::Show { view, files, nodes }).await.map(drop)
    }

    async fn fetch(&self, id: &str, files: impl Iterator<Item = &Entry>) -> Result<()> {
        let order =
            Order::Fetch { files: files.map(|it| it.id.clone()).collect(), time_limit: TIMEOUT };
        self.pager.call(&order).await.map(drop).context(Missing::Unreachable(id.into()))
    }

    /// A file that is laid out like the guest's memory. Its template must be here, or visited.
    pub async fn image(&self, visit: &RemoteArtifact, layout: Layout) -> Result<PathBuf> {
        let Artifact { id, snapshot_of, .. } = &visit.artifact;
        if let Some(image) = self.shared_image(id).filter(|image| image.exists()) {
            return Ok(image);
        }
        let (_, build) = snapshot_of.as_ref().context("it is no snapshot")?;
        let base = self.store.files(build).await?.into_iter().find(|it| it.path == files::MEMORY);
        let pack = |path: &String| {
            let found = visit.files.iter().find(|file| file.path == *path);
            found.map(|file| file.id.clone()).with_context(|| format!("{path} is missing"))
        };
        let name = format!("{id}.image");
        let order = Order::ShowImage {
            name: name.clone(),
            base: entry(base.context("its template has no memory")?),
            packs: layout.packs.iter().map(pack).collect::<Result<_>>()?,
            patches: layout.patches,
        };
        self.pager.call(&order).await.map(|_| self.mount.join(name))
    }

    /// Returns where each of its files then lies, whole and synced. After a failure, another call
    /// goes on from there.
    pub async fn fill(&self, visit: &RemoteArtifact) -> Result<Vec<(String, PathBuf)>> {
        // Even if no source is found, those that it had may do, such as the shared pool.
        let found = self.sources(&visit.artifact.id).await;
        if let Ok((_, nodes)) = &found {
            self.show(visit, nodes.clone()).await?;
        }
        if let Err(error) = self.fetch(&visit.artifact.id, visit.files.iter()).await {
            return Err(found.err().unwrap_or(error));
        }
        let seal = |entry: &Entry| {
            let path = self.file_store.path(&entry.id, "");
            let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(files::mode(entry.path.as_ref())))?;
            note(&self.file_store, &self.known, &file, &entry.index)?;
            anyhow::Ok((entry.path.clone(), path))
        };
        visit.files.iter().map(seal).collect()
    }

    /// Ends the visits to all other artifacts.
    pub async fn close_all_but(&self, ids: Vec<String>) -> Result<()> {
        self.pager.call(&Order::Keep(ids)).await.map(drop)
    }
}

fn entry(FileRecord { path, id, chunks, folder, .. }: FileRecord) -> Entry {
    Entry { path, id, index: chunks, folder }
}
