//! A thin client of Cloud Hypervisor's HTTP API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use sandboxd_jail::Jailed;
use serde_json::json;

use crate::vm::Monitor;

const MAX_REPLY_BYTES: usize = 1 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Api;

impl Api {
    /// The API opens a moment before the restore on the command line begins. A request that comes
    /// during the restore is answered after it, so this seldom asks twice.
    pub async fn wait_for_vm(&self, vmm: &Jailed) -> Result<()> {
        while !call(vmm, Method::GET, "vm.info", String::new()).await?.0.is_success() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Monitor for Api {
    async fn pause(&self, vmm: &Jailed) -> Result<()> {
        demand(vmm, Method::PUT, "vm.pause", String::new()).await
    }

    async fn resume(&self, vmm: &Jailed) -> Result<()> {
        demand(vmm, Method::PUT, "vm.resume", String::new()).await
    }

    async fn save(&self, vmm: &Jailed, folder: &str) -> Result<()> {
        let body = json!({"destination_url": format!("file://{folder}")});
        demand(vmm, Method::PUT, "vm.snapshot", body.to_string()).await
    }

    async fn is_running(&self, vmm: &Jailed) -> Result<bool> {
        let (_, info) = call(vmm, Method::GET, "vm.info", String::new()).await?;
        Ok(serde_json::from_slice::<serde_json::Value>(&info)
            .is_ok_and(|info| info["state"] == "Running"))
    }
}

async fn demand(vmm: &Jailed, method: Method, route: &str, body: String) -> Result<()> {
    let (status, reply) = call(vmm, method, route, body).await?;
    ensure!(
        status.is_success(),
        "Cloud Hypervisor refused {route}: {:?}",
        String::from_utf8_lossy(&reply)
    );
    Ok(())
}

async fn call(
    vmm: &Jailed,
    method: Method,
    route: &str,
    body: String,
) -> Result<(StatusCode, Bytes)> {
    let socket = vmm.connect().context("connecting to Cloud Hypervisor")?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let request = Request::builder()
        .method(method)
        .uri(format!("/api/v1/{route}"))
        .body(Full::<Bytes>::from(body))?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body =
            Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok((head.status, body.to_bytes()))
    };
    // The connection ends when the exchange drops its sender.
    tokio::join!(exchange, connection).0
}
