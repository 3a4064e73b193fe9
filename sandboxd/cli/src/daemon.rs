//! Finds the daemon that a command calls.

use anyhow::{Result, bail};
use sandboxd_client::Client;

const DEFAULT_URL: &str = "http://127.0.0.1:3000";
/// How to name a daemon, for an error that says that none was found.
pub const FIX: &str =
    "run `eval \"$(sudo sandboxd env)\"` on its host, or set SANDBOXD_URL and SANDBOXD_API_KEY";

/// The flags with which a binary finds a daemon on the same machine.
pub trait LocalDaemon: clap::Args {
    /// Whether any was given. They then take precedence over the variables.
    fn is_named(&self) -> bool;
    fn url(&self) -> Result<String>;
    fn first_key(&self) -> Result<String>;
    /// The key that acts for any team.
    fn operator_key(&self) -> Result<String>;
}

/// For a binary that has no daemon.
#[derive(Debug, clap::Args)]
pub struct NoLocalDaemon {}

impl LocalDaemon for NoLocalDaemon {
    fn is_named(&self) -> bool {
        false
    }

    fn url(&self) -> Result<String> {
        bail!("this sandboxd is only a client, and no server is named; {FIX}")
    }

    fn first_key(&self) -> Result<String> {
        self.url()
    }

    fn operator_key(&self) -> Result<String> {
        bail!("this sandboxd is only a client; --team is for root on the daemon's host")
    }
}

/// The daemon that `SANDBOXD_URL` and `SANDBOXD_API_KEY` name, or else the local one. The local
/// daemon's key is never sent to another URL.
pub fn find(local: &impl LocalDaemon) -> Result<Client> {
    let (url, key) = match (variable("SANDBOXD_URL", local), variable("SANDBOXD_API_KEY", local)) {
        (url, Some(key)) => (url.unwrap_or(DEFAULT_URL.into()), key),
        (Some(_), None) => bail!("SANDBOXD_URL is set, but SANDBOXD_API_KEY is not; {FIX}"),
        (None, None) => (local.url()?, local.first_key()?),
    };
    Ok(Client::new(&url, &key)?)
}

/// The same daemon, for callers who bring their own keys.
pub fn find_keyless(local: &impl LocalDaemon) -> Result<Client> {
    match variable("SANDBOXD_URL", local) {
        Some(url) => Ok(Client::new(&url, "")?),
        None => Ok(find(local)?.with_key("")),
    }
}

/// Whether the variables name no daemon, so that the local one is called.
pub fn is_local(local: &impl LocalDaemon) -> bool {
    ["SANDBOXD_URL", "SANDBOXD_API_KEY"].iter().all(|name| variable(name, local).is_none())
}

fn variable(name: &str, local: &impl LocalDaemon) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty() && !local.is_named())
}
