//! `sandboxd template build`.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Body, Method, header};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use crate::client::{Client, items, send, text};
use crate::commands::variables;
use crate::dockerfile::{Context, Step, translate};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const PASSWORD_VARIABLE: &str = "SANDBOXD_REGISTRY_PASSWORD";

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
    #[arg(long, value_name = "MIB", value_parser = crate::commands::mebibytes)]
    memory: Option<u32>,
    /// What is running in each sandbox [default: ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// Succeeds once that is ready [default: HEALTHCHECK, or else a wait of 20 s]
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// For the image's registry. The password comes from SANDBOXD_REGISTRY_PASSWORD
    #[arg(long, value_name = "NAME")]
    registry_user: Option<String>,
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
        let mut body = json!({
            "dockerDefaults": true,
            "force": self.no_cache,
            "startCmd": self.start_cmd.as_ref().or(plan.start.as_ref()),
            "readyCmd": self.ready_cmd.as_ref().or(plan.ready.as_ref()),
        });
        self.add_parent(&mut body, &plan.from, client).await?;
        let mut steps = Vec::new();
        for step in &plan.steps {
            let request = self.step(step, &context, client).await;
            steps.push(request.with_context(|| {
                format!("{}: line {}: {}", file.display(), step.line, step.kind)
            })?);
        }
        body["steps"] = steps.into();

        let wish = json!({
            "name": self.name,
            "tags": self.tag,
            "cpuCount": self.cpus,
            "memoryMB": self.memory,
        });
        let build = send(client.request(Method::POST, &["v3", "templates"]).json(&wish)).await?;
        let (name, id) = (text(&build["templateID"]), text(&build["buildID"]));
        send(client.request(Method::POST, &["v2", "templates", name, "builds", id]).json(&body))
            .await?;
        progress.set_message(format!("building {name}"));
        if let Some(reason) = follow(client, name, id, &progress).await? {
            let step = text(&reason["step"])
                .parse::<usize>()
                .ok()
                .and_then(|number| plan.steps.get(number.checked_sub(1)?));
            let place = step.map(|step| format!("{}: line {}: ", file.display(), step.line));
            bail!("{}{}", place.unwrap_or_default(), text(&reason["message"]));
        }
        drop(progress);
        for tag in items(&build["tags"]) {
            writeln!(std::io::stdout(), "{name}:{}", text(tag))?;
        }
        Ok(())
    }

    async fn add_parent(&self, body: &mut Value, from: &str, client: &Client) -> Result<()> {
        match from.split_once(':') {
            Some(("template", name)) => body["fromTemplate"] = name.into(),
            Some(("oci-archive" | "docker-archive", path)) => {
                let mut archive = File::open(self.context.join(path))
                    .with_context(|| format!("opening {path}"))?;
                let hash = blake3::Hasher::new()
                    .update_reader(&archive)
                    .with_context(|| format!("reading {path}"))?
                    .finalize()
                    .to_string();
                archive.rewind()?;
                self.upload(client, &hash, archive).await?;
                body["fromArchive"] = hash.into();
            }
            _ => body["fromImage"] = from.into(),
        }
        if let Some(user) = &self.registry_user {
            let password = std::env::var(PASSWORD_VARIABLE)
                .context(format!("--registry-user needs {PASSWORD_VARIABLE}"))?;
            body["fromImageRegistry"] =
                json!({"type": "registry", "username": user, "password": password});
        }
        Ok(())
    }

    async fn step(&self, step: &Step, context: &Context, client: &Client) -> Result<Value> {
        if step.sources.is_empty() {
            return Ok(json!({"type": step.kind, "args": step.args}));
        }
        let packed = context.pack(&step.sources)?;
        self.upload(client, &packed.hash, packed.tar).await?;
        Ok(json!({
            "type": step.kind,
            "args": ([&[packed.source], &step.args[..]].concat()),
            "filesHash": packed.hash,
        }))
    }

    async fn upload(&self, client: &Client, hash: &str, file: File) -> Result<()> {
        let link =
            send(client.request(Method::GET, &["templates", &self.name, "files", hash])).await?;
        if link["present"] != true {
            let request = client
                .http
                .put(text(&link["url"]))
                .header(header::CONTENT_LENGTH, file.metadata()?.len());
            send(request.body(Body::wrap_stream(ReaderStream::with_capacity(
                tokio::fs::File::from(file),
                256 << 10,
            ))))
            .await?;
        }
        Ok(())
    }
}

/// Prints the log until the build has ended. Returns the reason, if it failed.
async fn follow(
    client: &Client,
    name: &str,
    id: &str,
    progress: &ProgressBar,
) -> Result<Option<Value>> {
    let mut offset = 0;
    loop {
        let request = client.request(Method::GET, &["templates", name, "builds", id, "status"]);
        let status = send(request.query(&[("logsOffset", offset)])).await?;
        let lines = items(&status["logEntries"]);
        offset += lines.len();
        // The error is the command's own last word.
        for line in lines.iter().filter(|line| line["level"] != "error") {
            progress.suspend(|| eprintln!("{}", text(&line["message"])));
        }
        match text(&status["status"]) {
            _ if !lines.is_empty() => {}
            "ready" | "error" => return Ok(status.get("reason").cloned()),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

/// It shows only on a terminal, and goes when it is dropped.
pub fn spinner(message: String) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("it is well formed");
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(POLL_INTERVAL);
    spinner
}
