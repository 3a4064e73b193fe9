//! The client of a container's supervisor.

use std::fs::{self, File};

use anyhow::{Context, Result};
use async_trait::async_trait;
use sandboxd_container::{BOOT_ID_FILE, DISK_FILE, Reply, Request};
use sandboxd_jail::{Jailed, Limits};
use sandboxd_snapshot::{CheckpointStream, Shape, Template, Written, files};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use super::{is_warm, limits};
use crate::spec::in_slot;
use crate::vm::{DiskKind, Monitor, SavedState};

const CHECKPOINT: &str = "checkpoint";
/// A file that records the container's normal size while its limits are raised for CRIU. It lets
/// the next daemon restore the limits too.
const NORMAL_SHAPE_FILE: &str = "usual-shape.json";
/// A template's checkpoint may be this many times its memory size, because the pages that a
/// server's forked workers share are saved once for each.
const TEMPLATE_SIZE_FACTOR: u64 = 4;

/// The error for a container whose processes can't be saved in their current state. Its disk can
/// still be saved.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Unsavable(anyhow::Error);

#[derive(Debug, Default)]
pub struct Supervisor {
    /// The template that this container is building, if any.
    template: Option<Template>,
}

async fn call(supervisor: &Jailed, request: Request) -> Result<(bool, BufReader<UnixStream>)> {
    let (mut stream, mut line) = (BufReader::new(supervisor.connect()?), String::new());
    stream.write_all((serde_json::to_string(&request)? + "\n").as_bytes()).await?;
    stream.read_line(&mut line).await?;
    let reply: Reply = serde_json::from_str(&line).context("the supervisor did not reply")?;
    Ok((reply.map_err(anyhow::Error::msg)?, stream))
}

/// Checkpoints the container, after doubling its memory and thread limits. If memory were nearly
/// full, the kernel would otherwise kill a command to make room for CRIU.
async fn checkpoint(
    supervisor: &Jailed,
    shape: Shape,
    folder: String,
    max_bytes: u64,
) -> Result<()> {
    fs::write(supervisor.folder().join(NORMAL_SHAPE_FILE), serde_json::to_vec(&shape)?)?;
    let usual = limits(shape);
    let (memory_bytes, threads) = (usual.memory_bytes * 2, usual.threads * 2);
    supervisor.limit(Limits { memory_bytes, threads, ..usual })?;
    call(supervisor, Request::Checkpoint { folder, max_bytes }).await.map_err(Unsavable)?;
    Ok(())
}

/// Ends CRIU and restores the limits that [`checkpoint`] raised. This must happen before the
/// container runs again, because cgroup v1 can't lower a limit below the current use.
async fn restore_limits(supervisor: &Jailed) -> Result<()> {
    let note = supervisor.folder().join(NORMAL_SHAPE_FILE);
    if !fs::exists(&note)? {
        return Ok(());
    }
    let released = call(supervisor, Request::Release).await;
    supervisor.limit(limits(serde_json::from_slice(&fs::read(&note)?)?))?;
    fs::remove_file(note)?;
    released.map(drop)
}

impl Supervisor {
    pub fn for_template(template: &Template) -> Self {
        Self { template: Some(template.clone()) }
    }
}

#[async_trait]
impl Monitor for Supervisor {
    fn runtime(&self) -> &'static str {
        super::NAME
    }

    fn disk(&self) -> (&'static str, DiskKind) {
        (DISK_FILE, DiskKind::Mounted)
    }

    async fn pause(&self, supervisor: &Jailed) -> Result<()> {
        call(supervisor, Request::Pause).await.map(drop)
    }

    async fn resume(&self, supervisor: &Jailed) -> Result<()> {
        let limited = restore_limits(supervisor).await;
        call(supervisor, Request::Resume).await.and(limited)
    }

    async fn save(&self, supervisor: &Jailed, folder: &str) -> Result<()> {
        let manifest =
            &self.template.as_ref().context("this container is not building a template")?.manifest;
        let saved = File::create_new(supervisor.folder().join(&manifest.disk.file))?;
        if !is_warm(manifest) {
            return Ok(saved.set_len(manifest.shape.disk_bytes())?);
        }
        let max_bytes = TEMPLATE_SIZE_FACTOR * manifest.shape.memory_bytes();
        checkpoint(supervisor, manifest.shape, folder.into(), max_bytes).await?;
        fs::remove_file(supervisor.folder().join(files::STATE).join(BOOT_ID_FILE))?;
        call(supervisor, Request::Flush).await?;
        // Save a copy, because the processes may run for a moment as they are killed.
        let live = File::open(supervisor.folder().join(DISK_FILE))?;
        Ok(spawn_blocking(move || pmem_base::sparse::copy(&live, &saved)).await??)
    }

    async fn save_memory(&self, supervisor: &Jailed, shape: Shape) -> Result<SavedState> {
        checkpoint(supervisor, shape, in_slot(CHECKPOINT), shape.memory_bytes()).await?;
        let checkpoint_stream = CheckpointStream::of(&supervisor.folder().join(CHECKPOINT), shape)
            .map_err(Unsavable)?;
        let index = checkpoint_stream.index()?;
        Ok((Box::new(checkpoint_stream), index))
    }

    async fn is_running(&self, supervisor: &Jailed) -> Result<bool> {
        Ok(call(supervisor, Request::IsRunning).await?.0)
    }

    async fn written(&self, supervisor: &Jailed) -> Result<Written> {
        call(supervisor, Request::Flush).await?;
        Ok(Written::Raw(supervisor.folder().join(DISK_FILE)))
    }

    async fn export(&self, supervisor: &Jailed) -> Result<Option<BufReader<UnixStream>>> {
        self.pause(supervisor).await?;
        Ok(Some(call(supervisor, Request::Export).await?.1))
    }
}
