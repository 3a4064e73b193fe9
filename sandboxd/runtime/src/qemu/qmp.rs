//! A thin client of QEMU's machine protocol: JSON, a line at a time.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use sandboxd_jail::{Jailed, inside};
use sandboxd_snapshot::Shape;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::spec::OVERLAY;
use crate::vm::{DiskKind, Monitor, SavedState, open_for_saving};

const MAX_LINE_BYTES: u64 = 64 << 10;
pub const STREAM_FILE: &str = "stream";

#[derive(Clone, Debug, Default)]
pub struct Qmp(Arc<Mutex<Option<Connection>>>);

#[derive(Debug)]
struct Connection(BufReader<UnixStream>);

impl Qmp {
    pub async fn load(&self, vmm: &Jailed, folder: &str) -> Result<()> {
        self.migrate(vmm, "migrate-incoming", folder).await.context("loading the template's state")
    }

    /// Returns once QEMU has set up its machine, and so mapped its memory.
    pub async fn ready(&self, vmm: &Jailed) -> Result<()> {
        self.run(vmm, &[], false).await.map(drop)
    }

    async fn migrate(&self, vmm: &Jailed, command: &str, folder: &str) -> Result<()> {
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({"capability": name, "state": true}));
        let commands = [
            ("migrate-set-capabilities", json!({"capabilities": capabilities})),
            // There is no switch to announce the guest to, and no network link to throttle for.
            ("migrate-set-parameters", json!({"announce-rounds": 0, "max-bandwidth": 1_u64 << 40})),
            (command, json!({"uri": format!("file:{folder}/{STREAM_FILE}")})),
        ];
        self.run(vmm, &commands, true).await.map(drop)
    }

    /// Sends all commands at once and waits for their replies, and for a migration to end. Returns
    /// the last reply.
    async fn run(
        &self,
        vmm: &Jailed,
        commands: &[(&str, Value)],
        mut migrating: bool,
    ) -> Result<Value> {
        let mut kept = self.0.lock().await;
        // The connection is put back only after a complete exchange, so a cancelled call can't
        // leave a reply behind for the next call to misread.
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => Connection::open(vmm).await?,
        };
        connection.send(commands).await?;
        let (mut replies, mut last) = (commands.len(), Value::Null);
        while replies > 0 || migrating {
            let message = connection.receive().await?;
            if let Some(reply) = message.get("return") {
                last = reply.clone();
                replies = replies.saturating_sub(1);
            } else if message["event"] == "MIGRATION" {
                ensure!(message["data"]["status"] != "failed", "the migration failed");
                migrating &= message["data"]["status"] != "completed";
            }
        }
        *kept = Some(connection);
        Ok(last)
    }
}

#[async_trait]
impl Monitor for Qmp {
    fn runtime(&self) -> &'static str {
        super::NAME
    }

    fn disk(&self) -> (&'static str, DiskKind) {
        (OVERLAY, DiskKind::Waiting)
    }

    async fn pause(&self, vmm: &Jailed) -> Result<()> {
        self.run(vmm, &[("stop", json!({}))], false).await.map(drop)
    }

    async fn resume(&self, vmm: &Jailed) -> Result<()> {
        self.run(vmm, &[("cont", json!({}))], false).await.map(drop)
    }

    async fn save(&self, vmm: &Jailed, folder: &str) -> Result<()> {
        self.migrate(vmm, "migrate", folder).await
    }

    /// Uses `xen-save-devices-state`, which despite its name doesn't need Xen. It writes a
    /// migration stream without RAM.
    async fn save_memory(&self, vmm: &Jailed, shape: Shape) -> Result<SavedState> {
        let (ram, folder) = open_for_saving(vmm, shape)?;
        let arguments =
            json!({"filename": format!("{}/{STREAM_FILE}", inside::SAVING), "live": false});
        self.run(vmm, &[("xen-save-devices-state", arguments)], false).await?;
        Ok((ram, folder.read(STREAM_FILE)?))
    }

    async fn is_running(&self, vmm: &Jailed) -> Result<bool> {
        Ok(self.run(vmm, &[("query-status", json!({}))], false).await?["running"] == true)
    }

    async fn retry_writes(&self, vmm: &Jailed) -> Result<bool> {
        let status = self.run(vmm, &[("query-status", json!({}))], false).await?;
        let is_waiting = status["status"] == "io-error";
        if is_waiting {
            self.resume(vmm).await?;
        }
        Ok(is_waiting)
    }
}

impl Connection {
    async fn open(vmm: &Jailed) -> Result<Self> {
        let mut connection =
            Self(BufReader::with_capacity(1024, vmm.connect().context("connecting to QEMU")?));
        while connection.receive().await?.get("QMP").is_none() {}
        connection.send(&[("qmp_capabilities", json!({}))]).await?;
        while connection.receive().await?.get("return").is_none() {}
        Ok(connection)
    }

    async fn send(&mut self, commands: &[(&str, Value)]) -> Result<()> {
        // QEMU reads one byte at a time, so empty arguments are left out.
        let line = |(name, arguments): &(&str, Value)| match arguments.as_object() {
            Some(none) if none.is_empty() => json!({"execute": name}).to_string(),
            _ => json!({"execute": name, "arguments": arguments}).to_string(),
        };
        Ok(self.0.write_all(commands.iter().map(line).collect::<String>().as_bytes()).await?)
    }

    async fn receive(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        ensure!(!line.is_empty(), "QEMU closed its monitor");
        let message: Value = serde_json::from_slice(&line).context("reading QEMU's reply")?;
        if let Some(error) = message.get("error") {
            bail!("QEMU refused: {}", error["desc"]);
        }
        Ok(message)
    }
}
