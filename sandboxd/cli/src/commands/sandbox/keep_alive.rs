//! Keeps a sandbox running while a person uses it.

use std::time::Duration;

use anyhow::Result;
use sandboxd_api::SandboxState;
use sandboxd_client::{Client, Guest};

pub const USUAL_TIMEOUT: u32 = 3600;
/// While we are attached, the timeout is put off again and again.
pub const LEASE_SECONDS: u32 = 300;

/// Resumes the sandbox if it is paused, as `sandboxd resume` would.
pub async fn wake(client: &Client, id_or_prefix: &str) -> Result<Guest> {
    let id = client.resolve(id_or_prefix).await?;
    let is_paused = client.sandbox(&id).await?.listed.state == SandboxState::Paused;
    Ok(client.connect(&id, if is_paused { USUAL_TIMEOUT } else { LEASE_SECONDS }).await?)
}

pub async fn keeping_alive<T>(guest: &Guest, work: impl Future<Output = T>) -> T {
    let keep_alive = async {
        loop {
            // The work tells of whatever has happened to the sandbox.
            let _ = guest.client.refresh(&guest.id, LEASE_SECONDS).await;
            tokio::time::sleep(Duration::from_secs((LEASE_SECONDS / 5).into())).await;
        }
    };
    tokio::select! {
        done = work => done,
        never = keep_alive => never,
    }
}
