//! Which sandbox a client's calls go to.
//!
//! The daemon is what remembers: the sandbox has the name in its metadata, and is created under an
//! idempotency key, so that racing calls and other processes get the same one.

use std::collections::HashMap;

use anyhow::Result;
use parking_lot::Mutex;
use reqwest::StatusCode;
use sandboxd_api::{AutoResume, ListedSandbox, NewSandbox, SandboxFilter};
use sandboxd_client::{Client, Guest};

use super::Caller;

const LABEL: &str = "sandboxd.mcp";
/// Nobody can find such a sandbox again once we have been killed.
const TEMPORARY_RETENTION_SECONDS: u32 = 24 * 3600;
const MAX_REMEMBERED: usize = 100_000;

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// What new sandboxes start from
    #[arg(long, default_value = "code-interpreter-v1")]
    template: String,
    /// Pause a sandbox this long after its last call's own timeout; any use resumes it
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    idle: u32,
    /// Deny new sandboxes all outbound traffic
    #[arg(long)]
    no_internet: bool,
    /// Take a checkpoint after each step, and offer the tools that go back, compare and search
    #[arg(long)]
    history: bool,
}

#[derive(Clone)]
pub enum Selection {
    /// A sandbox's id.
    Given(String),
    Named(String),
    /// A random name. The sandbox ends with us.
    Temporary(String),
}

pub struct Sandboxes {
    settings: Settings,
    /// The last sandbox of each key and name.
    known: Mutex<HashMap<blake3::Hash, String>>,
}

impl Selection {
    /// The snapshot whose tags they are. A name's outlast its sandbox.
    pub(super) fn checkpoints(&self) -> String {
        match self {
            Self::Given(id) => format!("checkpoint-{id}"),
            Self::Named(name) | Self::Temporary(name) => format!("checkpoint-{}", digest(name)),
        }
    }
}

fn digest(name: &str) -> String {
    blake3::hash(name.as_bytes()).to_hex()[..32].into()
}

/// A fork has its parent's metadata, but belongs to whoever made it.
async fn find(client: &Client, name: &str) -> Result<Option<String>> {
    let is_it = |it: &ListedSandbox| {
        it.metadata.get(LABEL).is_some_and(|label| label == name) && it.parent_id.is_none()
    };
    let all = client.sandboxes(&SandboxFilter::default()).await?;
    Ok(all.into_iter().find(is_it).map(|it| it.identity.sandbox_id))
}

impl Sandboxes {
    pub fn may_have_desktops(&self) -> bool {
        !["base", "code-interpreter-v1"].contains(&&*self.settings.template)
    }

    pub fn keep_history(&self) -> bool {
        self.settings.history
    }

    pub fn new(settings: Settings) -> Self {
        Self { settings, known: Mutex::default() }
    }

    /// It is running, for at least that long. The flag says that it replaces one that ended.
    pub(super) async fn sandbox(&self, caller: &Caller, busy: u32) -> Result<(Guest, bool)> {
        let (client, seconds) = (&caller.client, self.settings.idle.saturating_add(busy));
        let name = match &caller.selection {
            Selection::Given(id) => return Ok((client.connect(id, seconds).await?, false)),
            Selection::Named(name) | Selection::Temporary(name) => name,
        };
        let known = self.known.lock().get(&client.digest_with(name)).cloned();
        if let Some(id) = &known {
            match client.connect(id, seconds).await {
                Err(error) if error.is(StatusCode::NOT_FOUND) => {}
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
        let is_temporary = matches!(caller.selection, Selection::Temporary(_));
        let body = NewSandbox {
            template_id: self.settings.template.clone(),
            timeout: Some(self.settings.idle),
            auto_pause: Some(true),
            // A link that the model gave its user must still open after the sandbox has paused.
            auto_resume: Some(AutoResume { enabled: true }),
            allow_internet_access: Some(!self.settings.no_internet),
            metadata: Some([(LABEL.into(), name.into())].into()),
            paused_retention_seconds: is_temporary.then_some(Some(TEMPORARY_RETENTION_SECONDS)),
            ..Default::default()
        };
        let key = format!("mcp-{}", digest(name));
        Ok(caller.client.create(&body, Some(&key)).await?.id)
    }
}

pub(super) async fn leave(Caller { client, selection }: &Caller) -> Result<()> {
    let Selection::Temporary(name) = selection else { return Ok(()) };
    if let Some(id) = find(client, name).await? {
        unless_missing(client.kill(&id).await)?;
    }
    unless_missing(client.delete_template(&selection.checkpoints()).await)
}

fn unless_missing(removed: sandboxd_client::Result<()>) -> Result<()> {
    match removed {
        Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(()),
        removed => Ok(removed?),
    }
}
