//! A thin client of Cloud Hypervisor's HTTP API.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use sandboxd_jail::{Jailed, inside};
use sandboxd_snapshot::Shape;
use serde_json::json;
use tokio::sync::Mutex;

use super::state::{Devices, MEMORY_FILE, STATE_ONLY_FILE};
use crate::spec::OVERLAY;
use crate::vm::{DiskKind, Monitor, SavedState, open_for_saving};

const MAX_REPLY_BYTES: usize = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, Default)]
pub struct Api(Arc<Mutex<Option<SendRequest<Full<Bytes>>>>>);

impl Api {
    /// Waits until the VM exists. The API opens shortly before the restore on the command line
    /// begins. A request that arrives during the restore is answered after it, so this seldom polls
    /// twice.
    pub async fn wait_for_vm(&self, vmm: &Jailed) -> Result<()> {
        while !self.call(vmm, Method::GET, "vm.info", String::new()).await?.0.is_success() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub async fn wait_until_running(&self, vmm: &Jailed) -> Result<()> {
        while !self.is_running(vmm).await? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn put(&self, vmm: &Jailed, route: &str, body: String) -> Result<()> {
        let (status, reply) = self.call(vmm, Method::PUT, route, body).await?;
        ensure!(
            status.is_success(),
            "Cloud Hypervisor refused {route}: {:?}",
            String::from_utf8_lossy(&reply)
        );
        Ok(())
    }

    async fn call(
        &self,
        vmm: &Jailed,
        method: Method,
        route: &str,
        body: String,
    ) -> Result<(StatusCode, Bytes)> {
        let mut kept = self.0.lock().await;
        // The connection is put back only after a complete exchange. If this call is cancelled,
        // dropping the sender closes it.
        let mut sender = match kept.take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let socket = vmm.connect().context("connecting to Cloud Hypervisor")?;
                let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
                tokio::spawn(connection);
                sender
            }
        };
        let request = Request::builder().method(method).uri(format!("/api/v1/{route}"));
        sender.ready().await?;
        let (head, body) = sender.send_request(request.body(body.into())?).await?.into_parts();
        let body =
            Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        *kept = Some(sender);
        Ok((head.status, body.to_bytes()))
    }
}

#[async_trait]
impl Monitor for Api {
    fn runtime(&self) -> &'static str {
        super::NAME
    }

    fn disk(&self) -> (&'static str, DiskKind) {
        (OVERLAY, DiskKind::Appended)
    }

    /// We remove the kernel file on purpose, so a guest reset shows up as an error about rebooting.
    fn explain(&self, errors: String) -> String {
        match errors.contains("Error rebooting VM") {
            true => "the guest has reset its machine".into(),
            false => errors,
        }
    }

    async fn pause(&self, vmm: &Jailed) -> Result<()> {
        self.put(vmm, "vm.pause", String::new()).await
    }

    async fn resume(&self, vmm: &Jailed) -> Result<()> {
        self.put(vmm, "vm.resume", String::new()).await
    }

    async fn save(&self, vmm: &Jailed, folder: &str) -> Result<()> {
        let body = json!({"destination_url": format!("file://{folder}")});
        self.put(vmm, "vm.snapshot", body.to_string()).await
    }

    /// Saves the device state without the memory.
    ///
    /// Cloud Hypervisor writes the memory file last and refuses to overwrite a file. We create that
    /// file first, so the snapshot fails just after it has written the device state, and we judge
    /// success by whether that state is complete. With the state-only patch, Cloud Hypervisor stops
    /// there on request.
    async fn save_memory(&self, vmm: &Jailed, shape: Shape) -> Result<SavedState> {
        let (ram, folder) = open_for_saving(vmm, shape)?;
        [MEMORY_FILE, STATE_ONLY_FILE].into_iter().try_for_each(|name| folder.touch(name))?;
        let saved = self.save(vmm, inside::SAVING).await;
        let devices = Devices::read(&folder).map_err(|error| saved.err().unwrap_or(error))?;
        Ok((ram, serde_json::to_vec(&devices)?))
    }

    async fn is_running(&self, vmm: &Jailed) -> Result<bool> {
        let (_, info) = self.call(vmm, Method::GET, "vm.info", String::new()).await?;
        Ok(serde_json::from_slice::<serde_json::Value>(&info)
            .is_ok_and(|info| info["state"] == "Running"))
    }
}
