//! Gives a keeper its orders.

use std::fs::File;

use anyhow::{Context, Result};
use async_trait::async_trait;
use parking_lot::Mutex;
use sandboxd_container::{BOOT_ID_FILE, DISK_FILE, Order, Reply};
use sandboxd_jail::{Jailed, Limits};
use sandboxd_snapshot::{Bale, Shape, Template, Written, files};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use super::{is_warm, limits};
use crate::spec::in_slot;
use crate::vm::{Monitor, SavedState};

const CHECKPOINT: &str = "checkpoint";

#[derive(Debug, Default)]
pub struct Keeper {
    /// The one that it is making, if any.
    template: Option<Template>,
    /// While CRIU has more room than the container, what the limits go back to.
    usual: Mutex<Option<Limits>>,
}

async fn call(keeper: &Jailed, order: Order) -> Result<(bool, BufReader<UnixStream>)> {
    let (mut stream, mut line) = (BufReader::new(keeper.connect()?), String::new());
    stream.write_all((serde_json::to_string(&order)? + "\n").as_bytes()).await?;
    stream.read_line(&mut line).await?;
    let reply: Reply = serde_json::from_str(&line).context("the keeper gave no answer")?;
    Ok((reply.map_err(anyhow::Error::msg)?, stream))
}

impl Keeper {
    pub fn making(template: &Template) -> Self {
        Self { template: Some(template.clone()), ..Self::default() }
    }

    /// Where memory is nearly full, the kernel would otherwise kill a command to make room.
    async fn checkpoint(&self, keeper: &Jailed, shape: Shape, folder: String) -> Result<()> {
        let usual = *self.usual.lock().insert(limits(shape));
        let (memory_bytes, threads) = (usual.memory_bytes * 2, usual.threads * 2);
        keeper.limit(Limits { memory_bytes, threads, ..usual })?;
        call(keeper, Order::Checkpoint(folder)).await.map(drop)
    }
}

#[async_trait]
impl Monitor for Keeper {
    async fn pause(&self, keeper: &Jailed) -> Result<()> {
        call(keeper, Order::Pause).await.map(drop)
    }

    async fn resume(&self, keeper: &Jailed) -> Result<()> {
        let resumed = call(keeper, Order::Resume).await;
        self.usual.lock().take().map(|usual| keeper.limit(usual)).transpose()?;
        resumed.map(drop)
    }

    async fn save(&self, keeper: &Jailed, folder: &str) -> Result<()> {
        let manifest = &self.template.as_ref().context("it is making no template")?.manifest;
        let saved = File::create_new(keeper.folder().join(&manifest.disk.file))?;
        if !is_warm(manifest) {
            return Ok(saved.set_len(manifest.shape.disk_bytes())?);
        }
        self.checkpoint(keeper, manifest.shape, folder.into()).await?;
        std::fs::remove_file(keeper.folder().join(files::STATE).join(BOOT_ID_FILE))?;
        call(keeper, Order::Flush).await?;
        // A copy, since its processes may get to run for a moment as they are killed.
        let live = File::open(keeper.folder().join(DISK_FILE))?;
        Ok(spawn_blocking(move || pmem_base::sparse::copy(&live, &saved)).await??)
    }

    async fn save_memory(&self, keeper: &Jailed, shape: Shape) -> Result<SavedState> {
        self.checkpoint(keeper, shape, in_slot(CHECKPOINT)).await?;
        let bale = Bale::of(&keeper.folder().join(CHECKPOINT), shape)?;
        let index = bale.index()?;
        Ok((Box::new(bale), index))
    }

    async fn is_running(&self, keeper: &Jailed) -> Result<bool> {
        Ok(call(keeper, Order::IsRunning).await?.0)
    }

    async fn written(&self, keeper: &Jailed) -> Result<Written> {
        call(keeper, Order::Flush).await?;
        Ok(Written::Raw(keeper.folder().join(DISK_FILE)))
    }

    async fn export(&self, keeper: &Jailed) -> Result<Option<BufReader<UnixStream>>> {
        self.pause(keeper).await?;
        Ok(Some(call(keeper, Order::Export).await?.1))
    }
}
