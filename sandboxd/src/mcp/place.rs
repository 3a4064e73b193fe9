//! Which sandbox a client's calls go to.
//!
//! The daemon is what remembers: the sandbox has the name in its metadata, and is created under an
//! idempotency key, so that racing calls and other processes get the same one.

use std::collections::HashMap;

use anyhow::Result;
use parking_lot::Mutex;
use reqwest::StatusCode;
use serde_json::json;

use super::Caller;
use crate::client::{Client, Guest, Refusal, text};

const LABEL: &str = "sandboxd.mcp";
/// Nobody can find such a sandbox again once we have been killed.
const OWN_RETENTION_SECONDS: u32 = 24 * 3600;
const MAX_REMEMBERED: usize = 100_000;

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// What new sandboxes start from
    #[arg(long, default_value = "code-interpreter-v1")]
    template: String,
    /// Pause a sandbox after this long with no call; the next call resumes it
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    idle: u32,
    /// Deny new sandboxes all outbound traffic
    #[arg(long)]
    no_internet: bool,
}

#[derive(Clone)]
pub enum Place {
    /// A sandbox's id.
    Given(String),
    Named(String),
    /// A random name. The sandbox ends with us.
    Own(String),
}

pub struct Places {
    settings: Settings,
    /// The last sandbox of each key and name.
    known: Mutex<HashMap<blake3::Hash, String>>,
}

impl Place {
    /// The snapshot whose tags they are. A name's outlast its sandbox.
    pub(super) fn checkpoints(&self) -> String {
        match self {
            Self::Given(id) => format!("checkpoint-{id}"),
            Self::Named(name) | Self::Own(name) => format!("checkpoint-{}", digest(name)),
        }
    }
}

fn digest(name: &str) -> String {
    blake3::hash(name.as_bytes()).to_hex()[..32].into()
}

/// A fork has its parent's metadata, but belongs to whoever made it.
async fn find(client: &Client, name: &str) -> Result<Option<String>> {
    let all = client.sandboxes(&[]).await?;
    let found = all.iter().find(|it| it["metadata"][LABEL] == name && it["parentID"].is_null());
    Ok(found.map(|it| text(&it["sandboxID"]).into()))
}

impl Places {
    pub fn new(settings: Settings) -> Self {
        Self { settings, known: Mutex::default() }
    }

    /// It is running, for at least that long. The flag says that it replaces one that ended.
    pub(super) async fn sandbox(&self, caller: &Caller, busy: u32) -> Result<(Guest, bool)> {
        let (client, seconds) = (&caller.client, self.settings.idle.saturating_add(busy));
        let name = match &caller.place {
            Place::Given(id) => return Ok((client.connect(id, seconds).await?, false)),
            Place::Named(name) | Place::Own(name) => name,
        };
        let known = self.known.lock().get(&client.digest_with(name)).cloned();
        if let Some(id) = &known {
            match client.connect(id, seconds).await {
                Err(error) if Refusal::is(&error, StatusCode::NOT_FOUND) => {}
                connected => return Ok((connected?, false)),
            }
        }
        let id = self.find_or_create(caller, name).await?;
        {
            let mut all = self.known.lock();
            if all.len() >= MAX_REMEMBERED {
                all.clear();
            }
            all.insert(client.digest_with(name), id.clone());
        }
        Ok((client.connect(&id, seconds).await?, known.is_some()))
    }

    async fn find_or_create(&self, caller: &Caller, name: &str) -> Result<String> {
        if let Some(id) = find(&caller.client, name).await? {
            return Ok(id);
        }
        let mut body = json!({
            "templateID": self.settings.template,
            "timeout": self.settings.idle,
            "autoPause": true,
            "allow_internet_access": !self.settings.no_internet,
            "metadata": {LABEL: name},
        });
        if let Place::Own(_) = caller.place {
            body["pausedRetentionSeconds"] = OWN_RETENTION_SECONDS.into();
        }
        let key = format!("mcp-{}", digest(name));
        Ok(caller.client.create(body, Some(&key)).await?.id)
    }
}

pub(super) async fn leave(Caller { client, place }: &Caller) -> Result<()> {
    let Place::Own(name) = place else { return Ok(()) };
    if let Some(id) = find(client, name).await? {
        remove(client, &["sandboxes", &id]).await?;
    }
    remove(client, &["templates", &place.checkpoints()]).await
}

async fn remove(client: &Client, path: &[&str]) -> Result<()> {
    match client.delete(path).await {
        Err(error) if Refusal::is(&error, StatusCode::NOT_FOUND) => Ok(()),
        removed => removed,
    }
}
