//! `sandboxd run`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use super::exec::{How, split};
use super::{lifecycle, pair};
use crate::client::{Client, Refusal};
use crate::commands::print;

pub const USUAL_TIMEOUT: u32 = 3600;
/// While we are attached, the timeout is put off again and again.
const LEASE: Duration = Duration::from_secs(300);

#[derive(Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    pub how: How,
    #[command(flatten)]
    pub new: New,
    /// Remove the sandbox when the command ends, or with -d at its timeout
    #[arg(long)]
    pub rm: bool,
    /// With -d, describe the sandbox in JSON
    #[arg(long, requires = "detach")]
    pub json: bool,
    /// A template or a snapshot, such as base, then a command [default: a shell; with -d, none]
    #[arg(required = true, trailing_var_arg = true, value_names = ["TEMPLATE", "COMMAND"], num_args = 1..)]
    pub words: Vec<String>,
}

#[derive(Debug, Default, clap::Args)]
pub struct New {
    /// When the sandbox is paused or removed [default: with -d, 3600; else not while attached]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// [default: the template's]
    #[arg(long)]
    cpus: Option<u32>,
    /// [default: the template's]
    #[arg(short, long, value_name = "MIB")]
    memory: Option<u32>,
    /// Add metadata
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Deny all outbound traffic that --allow does not name
    #[arg(long)]
    no_internet: bool,
    /// An address, a range, a domain or *.domain
    #[arg(long, value_name = "HOST", requires = "no_internet")]
    allow: Vec<String>,
}

impl Run {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let (Self { how, new, .. }, (template, command)) = (&self, split(&self.words));
        let lease = u32::try_from(LEASE.as_secs())?;
        let body = json!({
            "templateID": template,
            "timeout": new.timeout.unwrap_or(if how.detach { USUAL_TIMEOUT } else { lease }),
            "autoPause": !self.rm,
            "cpuCount": new.cpus,
            "memoryMB": new.memory,
            "metadata": new.label.iter().cloned().collect::<BTreeMap<_, _>>(),
            "envVars": how.place.variables(),
            "allow_internet_access": !new.no_internet,
            "network": {"allowOut": new.allow},
        });
        let guest = client.create(body, None).await?;
        let keep_alive = async {
            loop {
                tokio::time::sleep(LEASE / 5).await;
                let body = json!({"duration": lease});
                // The command's stream tells of whatever has happened to the sandbox.
                let _ = client.post(&["sandboxes", &guest.id, "refreshes"], body).await;
            }
        };
        let code = match how.detach && command.is_empty() {
            true => Ok(0),
            false => tokio::select! {
                code = how.run(&guest, command) => code,
                never = keep_alive, if new.timeout.is_none() => match never as Infallible {},
            },
        };
        let ended = match (how.detach, &code) {
            (true, Ok(_)) if self.json => {
                print::json(&client.get(&["sandboxes", &guest.id]).await?)
            }
            (true, Ok(_)) => print::line(&guest.id),
            (false, _) if !self.rm => lifecycle::pause(client, &guest.id).await,
            _ => client.delete(&["sandboxes", &guest.id]).await,
        };
        match ended {
            Err(error) if code.is_ok() && !Refusal::is(&error, StatusCode::NOT_FOUND) => Err(error),
            _ => code,
        }
    }
}
