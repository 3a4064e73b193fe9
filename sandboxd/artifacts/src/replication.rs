//! How artifacts are found, and how other nodes learn of them. A single node needs only its own
//! disk for that. The crate `cluster` has the other implementation.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use sandboxd_common::Result;
use sandboxd_snapshot::{Snapshot, Template};
use sandboxd_store::{Keep, TeamId};

/// A snapshot, with the template that it differs from. Neither is deleted while this exists.
#[derive(Clone, Debug)]
pub struct OpenSnapshot {
    pub snapshot: Arc<Snapshot>,
    pub template: Arc<Template>,
    /// If the snapshot is still on another node, a file that reads as its memory.
    pub remote_memory: Option<PathBuf>,
}

impl OpenSnapshot {
    pub fn local(snapshot: Arc<Snapshot>, template: Arc<Template>) -> Self {
        Self { snapshot, template, remote_memory: None }
    }

    pub fn id(&self) -> &str {
        &self.snapshot.id
    }
}

/// How much of an artifact must be on this node before it is returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Its blocks may be fetched as they are read, which suits a restore.
    Readable,
    /// All of it, for code that links to its files or reads them all.
    Whole,
}

impl Need {
    /// What a start needs that takes this much of a snapshot.
    pub fn to_start(keep: Keep) -> Self {
        if keep == Keep::Memory { Self::Readable } else { Self::Whole }
    }
}

#[async_trait]
pub trait Replication: std::fmt::Debug + Send + Sync {
    async fn open_template(&self, id: &str, need: Need) -> Result<Arc<Template>>;

    async fn open_snapshot(
        &self,
        team: &TeamId,
        id: &str,
        build_id: &str,
        need: Need,
    ) -> Result<OpenSnapshot>;

    /// Fetches all of a snapshot, but not its template.
    async fn whole_snapshot(&self, team: &TeamId, id: &str) -> Result<Arc<Snapshot>>;

    /// Registers this node as a replica of a template that it has made. It must come before any row
    /// refers to the template.
    async fn register_template(&self, _template: &Template) -> Result<()> {
        Ok(())
    }

    /// Does the same for a snapshot.
    async fn register_snapshot(&self, _team: &TeamId, _snapshot: &Snapshot) -> Result<()> {
        Ok(())
    }

    /// Makes a snapshot ready for another node that is about to start from it.
    async fn publish(&self, _snapshot: &OpenSnapshot) -> Result<()> {
        Ok(())
    }

    /// Says that a row has come to refer to an artifact, which may now belong in the bucket.
    fn references_changed(&self) {}

    /// Of these artifacts, those that this node must keep for other nodes, or keeps as a cache.
    async fn retained(&self, _among: &[String]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Says that garbage collection may have removed these artifacts.
    fn removed(&self, _ids: &[String]) {}

    /// The copy of a template's file in the memory pool that the nodes share, if there is one.
    fn shared_copy(&self, _original: &Path) -> Option<PathBuf> {
        None
    }
}
