//! `sandboxd template build`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::ProgressBar;
use sandboxd_api::{
    AcceptedBuild, BuildFailure, BuildLogFilter, BuildPlan, BuildStatus, Dockerfile, Level,
    NewBuild,
};
use sandboxd_client::Client;

use crate::commands::pull::Login;
use crate::dockerfile::{Context, Upload, archives, sources};
use crate::flags::variables;
use crate::print::spinner;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Build {
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    /// The folder that COPY reads from
    #[arg(default_value = ".")]
    context: PathBuf,
    /// [default: Dockerfile, or else e2b.Dockerfile, in that folder]
    #[arg(short, long, value_name = "DOCKERFILE")]
    file: Option<PathBuf>,
    /// A further tag. With none at all, it gets `default`
    #[arg(short, long)]
    tag: Vec<String>,
    /// With no value, that of the variable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// For `RUN --mount=type=secret`. With only an id, it is the variable of that name
    #[arg(long, value_name = "id=ID[,src=FILE|,env=VARIABLE]")]
    secret: Vec<String>,
    /// The stage that becomes the template [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Send the whole folder, and not only the files that the Dockerfile names
    #[arg(long)]
    whole_context: bool,
    /// [default: as many as base has]
    #[arg(long)]
    cpus: Option<u32>,
    /// [default: 1024]
    #[arg(long, value_name = "MIB", value_parser = crate::flags::mebibytes)]
    memory: Option<u32>,
    /// The size of the disk for what steps and sandboxes write [default: as base has]
    #[arg(long, value_name = "MIB", value_parser = crate::flags::mebibytes)]
    disk: Option<u32>,
    /// Boot systemd in its sandboxes, and install it if it is missing [default: as in its parent]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    systemd: Option<bool>,
    /// What is running in each sandbox [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// Succeeds once that is ready [default: HEALTHCHECK, or else a wait of 20 s]
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    #[command(flatten)]
    login: Login,
    /// The registry that the login is for [default: that of the only image]
    #[arg(long, value_name = "HOST", requires = "registry_user")]
    registry: Option<String>,
    /// Run every step anew
    #[arg(long)]
    no_cache: bool,
}

impl Build {
    pub async fn run(self, client: &Client) -> Result<()> {
        let usual =
            ["Dockerfile", "e2b.Dockerfile", "dockerfile"].map(|name| self.context.join(name));
        let file =
            self.file.as_ref().or(usual.iter().find(|file| file.exists())).unwrap_or(&usual[0]);
        let text =
            fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
        let (context, progress) =
            (Context::open(&self.context, file)?, spinner("sending the files".into()));
        let body = BuildPlan {
            from_dockerfile: Some(self.send(text, &context, client).await?),
            from_image_registry: self.login.get()?,
            force: Some(self.no_cache),
            systemd: self.systemd,
            start_cmd: self.start_cmd,
            ready_cmd: self.ready_cmd,
            ..Default::default()
        };

        let new = NewBuild {
            name: Some(self.name),
            tags: Some(self.tag),
            cpu_count: self.cpus,
            memory_mb: self.memory,
            disk_size_mb: self.disk,
            ..Default::default()
        };
        let build = client.start_build(&new, &body).await?;
        progress.set_message(format!("building {}", build.template_id));
        if let Some(failure) = follow(client, &build, &progress).await? {
            bail!(failure.message);
        }
        drop(progress);
        for tag in &build.tags {
            writeln!(std::io::stdout(), "{}:{tag}", build.template_id)?;
        }
        Ok(())
    }

    /// Uploads what the Dockerfile needs, and returns the request's part for it.
    async fn send(&self, text: String, context: &Context, client: &Client) -> Result<Dockerfile> {
        let secrets = self.secret.iter().map(|flag| read_secret(flag)).collect::<Result<_>>()?;
        let (build_args, mut uploads) = (variables(&self.build_arg), BTreeMap::new());
        for name in archives(&text, build_args.values()) {
            let path = self.context.join(name.split_once(':').unwrap_or_default().1);
            // The Dockerfile may not use it. If it does, the build says that it is missing.
            if path.exists() {
                let hash = self.send_archive(&path, client).await;
                uploads.insert(
                    name.into(),
                    hash.with_context(|| format!("sending {}", path.display()))?,
                );
            }
        }
        let needed = sources(&text).filter(|_| !self.whole_context);
        let Upload { tar, hash, is_partial } = context.pack(needed.as_deref())?;
        client.upload(&self.name, &hash, tar).await?;
        Ok(Dockerfile {
            text,
            context: Some(hash),
            is_context_partial: Some(is_partial),
            archives: Some(uploads),
            build_args: Some(build_args),
            secrets: Some(secrets),
            target: self.target.clone(),
            registry: self.registry.clone(),
            ..Default::default()
        })
    }

    async fn send_archive(&self, path: &Path, client: &Client) -> Result<String> {
        let mut archive = File::open(path)?;
        let hash = blake3::Hasher::new().update_reader(&archive)?.finalize().to_string();
        archive.rewind()?;
        client.upload(&self.name, &hash, archive).await?;
        Ok(hash)
    }
}

/// Takes the flag as Docker does, and returns the secret's id and its value in base64.
fn read_secret(flag: &str) -> Result<(String, String)> {
    let usage = "--secret takes id=ID, and then src=FILE or env=VARIABLE";
    let (mut id, mut file, mut variable) = (None, None, None);
    for option in flag.split(',') {
        match option.split_once('=').context(usage)? {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => file = Some(value),
            ("env", value) => variable = Some(value),
            ("type", "file") => {}
            _ => bail!(usage),
        }
    }
    let id = id.context(usage)?;
    let value = match (file, variable.unwrap_or(id)) {
        (Some(file), _) => fs::read(file).with_context(|| format!("reading {file}"))?,
        (None, name) => std::env::var_os(name)
            .with_context(|| format!("{name} is not set"))?
            .into_encoded_bytes(),
    };
    Ok((id.into(), BASE64_STANDARD.encode(value)))
}

/// Prints the log until the build has ended. Returns the reason, if it failed.
async fn follow(
    client: &Client,
    build: &AcceptedBuild,
    progress: &ProgressBar,
) -> Result<Option<BuildFailure>> {
    let mut offset = 0;
    loop {
        let filter = BuildLogFilter { logs_offset: Some(offset), ..Default::default() };
        let now = client.build_progress(build, &filter).await?;
        offset += u32::try_from(now.log_entries.len())?;
        // The caller prints the error, as this command's last line.
        for entry in now.log_entries.iter().filter(|entry| entry.level != Level::Error) {
            progress.suspend(|| anstream::eprintln!("{}", entry.message));
        }
        match now.status {
            _ if !now.log_entries.is_empty() => {}
            BuildStatus::Ready | BuildStatus::Error => return Ok(now.reason),
            BuildStatus::Waiting | BuildStatus::Building => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}
