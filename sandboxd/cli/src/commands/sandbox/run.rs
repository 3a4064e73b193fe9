//! `sandboxd run`.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::StatusCode;
use sandboxd_api::{NetworkOptions, NewSandbox, VolumeMount};
use sandboxd_client::Client;

use super::exec::{How, split};
use super::keep_alive::{LEASE_SECONDS, USUAL_TIMEOUT};
use crate::commands::pull::{Login, with_progress};
use crate::flags::{mebibytes, pair};
use crate::print;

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
    /// A template, a snapshot or an image, such as base or python:3.13, then a command [default: a shell; with -d, none]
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
    #[arg(short, long, value_name = "MIB", value_parser = mebibytes)]
    memory: Option<u32>,
    /// The size of its disk [default: the template's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    disk: Option<u32>,
    /// Mount a volume, or with host/NAME a folder that the operator offers
    #[arg(short, long, value_name = "NAME:PATH[:ro]", value_parser = mount)]
    volume: Vec<VolumeMount>,
    /// Add metadata
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Deny all outbound traffic that --allow does not name
    #[arg(long)]
    no_internet: bool,
    /// An address, a range, a domain or *.domain
    #[arg(long, value_name = "HOST", requires = "no_internet")]
    allow: Vec<String>,
    /// Let it use a secret for HTTPS to these hosts, through the variable of that name
    #[arg(long, value_name = "NAME=HOST,...", value_parser = secret)]
    secret: Vec<(String, String)>,
    /// Open its ports only to the signed links of `sandboxd url`, or to its traffic token
    #[arg(long)]
    private: bool,
    /// Take a checkpoint after each command and write; `sandboxd history` lists them
    #[arg(long)]
    history: bool,
    /// Give it no browser
    #[arg(long)]
    no_browser: bool,
    /// Share a browser only with sandboxes of this group
    #[arg(long, value_name = "NAME", conflicts_with = "no_browser")]
    browser_group: Option<String>,
    #[command(flatten)]
    login: Login,
}

fn secret(text: &str) -> Result<(String, String), &'static str> {
    pair(text).map_err(|_| "name the secret's hosts too, as in gh_token=github.com,api.github.com")
}

fn mount(text: &str) -> Result<VolumeMount, String> {
    let (name, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [name, path] => (name, path, None),
        [name, path, mode @ ("ro" | "rw")] => (name, path, Some(mode == "ro")),
        _ => return Err("it must be NAME:PATH, with an optional :ro or :rw".into()),
    };
    if name.starts_with(['/', '.', '~']) {
        let fix = "copy it with `sandboxd volume cp`, or see volumes.host_folders in the config";
        return Err(format!("a local folder can't be mounted by its path; {fix}"));
    }
    Ok(VolumeMount { name: name.into(), path: path.into(), read_only })
}

impl Run {
    pub async fn run(self, client: &Client) -> Result<u8> {
        let (Self { how, new, .. }, (template, command)) = (&self, split(&self.words));
        let usual_timeout = if how.detach { USUAL_TIMEOUT } else { LEASE_SECONDS };
        let mut secrets = BTreeMap::<_, Vec<_>>::new();
        for (name, hosts) in &new.secret {
            secrets.entry(name.clone()).or_default().extend(hosts.split(',').map(Into::into));
        }
        let body = NewSandbox {
            template_id: template.into(),
            image_registry: new.login.get()?,
            timeout: Some(new.timeout.unwrap_or(usual_timeout)),
            auto_pause: Some(!self.rm),
            cpu_count: new.cpus,
            memory_mb: new.memory,
            disk_size_mb: new.disk,
            metadata: Some(new.label.iter().cloned().collect()),
            volume_mounts: Some(new.volume.clone()).filter(|it| !it.is_empty()),
            browser: new.no_browser.then_some(false),
            history: new.history.then_some(true),
            browser_group: new.browser_group.clone(),
            env_vars: Some(how.place.variables()),
            allow_internet_access: Some(!new.no_internet),
            network: Some(NetworkOptions {
                allow_out: Some(new.allow.clone()),
                secrets: Some(secrets).filter(|it| !it.is_empty()),
                allow_public_traffic: Some(!new.private),
                ..Default::default()
            }),
            ..Default::default()
        };
        let guest = with_progress(client, template, client.create(&body, None)).await?;
        let code = match (how.detach && command.is_empty(), new.timeout) {
            (true, _) => Ok(0),
            (false, Some(_)) => how.run(&guest, command).await,
            (false, None) => how.run_and_keep_alive(&guest, command).await,
        };
        let ended = match (how.detach, &code) {
            (true, Ok(0)) if self.json => {
                return print::json(&client.sandbox(&guest.id).await?).and(code);
            }
            (true, Ok(0)) => return print::line(&guest.id).and(code),
            (false, _) if !self.rm => client.pause(&guest.id).await,
            _ => client.kill(&guest.id).await,
        };
        match ended {
            Err(error) if code.is_ok() && !error.is(StatusCode::NOT_FOUND) => Err(error.into()),
            _ => code,
        }
    }
}
