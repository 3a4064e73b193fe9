//! `sandboxd template build`.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use indicatif::ProgressBar;
use sandboxd_api::{
    AcceptedBuild, BuildFailure, BuildLogFilter, BuildPlan, BuildStatus, BuildStep, Level, NewBuild,
};
use sandboxd_client::Client;

use crate::commands::pull::Login;
use crate::dockerfile::{Context, Step, translate};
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
        let source =
            fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
        let plan = translate(&source, &variables(&self.build_arg))
            .with_context(|| file.display().to_string())?;
        plan.notes.iter().for_each(|note| eprintln!("{}: {note}", file.display()));

        let (context, progress) =
            (Context::open(&self.context, file)?, spinner("sending the files".into()));
        let mut body = BuildPlan {
            docker_defaults: Some(true),
            force: Some(self.no_cache),
            systemd: self.systemd,
            start_cmd: self.start_cmd.clone().or(plan.start),
            ready_cmd: self.ready_cmd.clone().or(plan.ready),
            ..Default::default()
        };
        self.add_parent(&mut body, &plan.from, client).await?;
        let mut steps = Vec::new();
        for step in &plan.steps {
            let request = self.step(step, &context, client).await;
            steps.push(request.with_context(|| {
                format!("{}: line {}: {}", file.display(), step.line, step.kind)
            })?);
        }
        body.steps = Some(steps);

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
            let number = failure.step.parse::<usize>().ok();
            let step = number.and_then(|number| plan.steps.get(number.checked_sub(1)?));
            let place = step.map(|step| format!("{}: line {}: ", file.display(), step.line));
            bail!("{}{}", place.unwrap_or_default(), failure.message);
        }
        drop(progress);
        for tag in &build.tags {
            writeln!(std::io::stdout(), "{}:{tag}", build.template_id)?;
        }
        Ok(())
    }

    async fn add_parent(&self, body: &mut BuildPlan, from: &str, client: &Client) -> Result<()> {
        match from.split_once(':') {
            Some(("template", name)) => body.from_template = Some(name.into()),
            Some(("oci-archive" | "docker-archive", path)) => {
                let mut archive = File::open(self.context.join(path))
                    .with_context(|| format!("opening {path}"))?;
                let hash = blake3::Hasher::new()
                    .update_reader(&archive)
                    .with_context(|| format!("reading {path}"))?
                    .finalize()
                    .to_string();
                archive.rewind()?;
                client.upload(&self.name, &hash, archive).await?;
                body.from_archive = Some(hash);
            }
            _ => body.from_image = Some(from.into()),
        }
        body.from_image_registry = self.login.get()?;
        Ok(())
    }

    async fn step(&self, step: &Step, context: &Context, client: &Client) -> Result<BuildStep> {
        let (mut args, mut files_hash) = (step.args.clone(), None);
        if !step.sources.is_empty() {
            let packed = context.pack(&step.sources)?;
            client.upload(&self.name, &packed.hash, packed.tar).await?;
            args.insert(0, packed.source);
            files_hash = Some(packed.hash);
        }
        Ok(BuildStep { r#type: step.kind.into(), args: Some(args), files_hash, force: None })
    }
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
