//! `sandboxd volume cp`. A folder travels file by file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::StatusCode;
use sandboxd_api::{VolumeEntry, VolumeEntryType};
use sandboxd_client::{Client, VolumeFiles};
use walkdir::WalkDir;

use crate::commands::transfer::{body, name_within, remote, save, save_as};

const USE_A_SANDBOX: &str = "is neither a file nor a folder; to copy links, mount the volume in a \
    sandbox and use `sandboxd cp`";

#[derive(Debug, clap::Args)]
pub struct Cp {
    /// A local path, VOLUME:PATH, or - for stdin. With /. at its end, what is in a folder
    source: String,
    /// Likewise, or - for stdout. If it is a folder that exists, the copy goes into it
    destination: String,
}

impl Cp {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { source, destination } = &self;
        match (remote(source), remote(destination)) {
            (None, Some((name, path))) => {
                upload(source, &client.volume_files(name).await?, path).await
            }
            (Some((name, path)), None) => {
                download(&client.volume_files(name).await?, path, destination).await
            }
            _ => bail!("one of the two paths must be VOLUME:PATH, and the other local"),
        }
    }
}

async fn upload(source: &str, volume: &VolumeFiles, path: &str) -> Result<()> {
    if source == "-" {
        return Ok(volume.write(path, None, body(tokio::io::stdin())).await.map(drop)?);
    }
    // Nothing is sent unless all of it can be.
    let entries = WalkDir::new(source).sort_by_file_name().into_iter();
    let entries =
        entries.collect::<Result<Vec<_>, _>>().with_context(|| format!("reading {source}"))?;
    for entry in entries.iter().skip(1) {
        let (kind, shown) = (entry.file_type(), entry.path().display());
        ensure!(kind.is_file() || kind.is_dir(), "{shown} {USE_A_SANDBOX}");
        ensure!(entry.file_name().to_str().is_some(), "the name of {shown} is not UTF-8");
    }
    let is_into = match volume.stat(path).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => path.ends_with('/') && entries.len() == 1,
        found => found?.kind == VolumeEntryType::Directory,
    };
    let top = Path::new(path).join(if is_into { name_within(source) } else { "".as_ref() });
    for local in entries.iter().map(|entry| entry.path()) {
        let target = top.join(local.strip_prefix(source)?).display().to_string();
        let facts = local.metadata().with_context(|| format!("reading {}", local.display()))?;
        if facts.is_dir() {
            volume.make_folder(&target).await?;
        } else {
            let file = tokio::fs::File::open(local).await;
            let file = file.with_context(|| format!("reading {}", local.display()))?;
            volume.write(&target, Some(facts.mode() & 0o777), body(file)).await?;
        }
    }
    Ok(())
}

async fn download(volume: &VolumeFiles, path: &str, destination: &str) -> Result<()> {
    if destination == "-" {
        return save(volume.read(path).await?, std::io::stdout()).await;
    }
    let (top, mut target) = (volume.stat(path).await?, PathBuf::from(destination));
    let is_folder = top.kind == VolumeEntryType::Directory;
    if target.is_dir() || (destination.ends_with('/') && !is_folder) {
        target.push(name_within(path));
    }
    let is_named = |it: &Path| it == Path::new(destination);
    if !is_folder {
        return save_as(volume.read(path).await?, &target, is_named(&target), top.mode).await;
    }
    let mut pending = vec![(top, target)];
    while let Some((VolumeEntry { kind, path, mode, .. }, target)) = pending.pop() {
        if kind == VolumeEntryType::File {
            save_as(volume.read(&path).await?, &target, false, mode).await?;
            continue;
        }
        let (shown, is_link) = (target.display(), target.is_symlink() && !is_named(&target));
        ensure!(kind == VolumeEntryType::Directory, "{path} {USE_A_SANDBOX}");
        ensure!(!is_link, "{shown} is a link, which a sandbox may have left there");
        fs::create_dir_all(&target).with_context(|| format!("creating {shown}"))?;
        for entry in volume.list(&path).await? {
            let name = Path::new(&entry.name).file_name().context("an entry has no valid name")?;
            pending.push((entry.clone(), target.join(name)));
        }
    }
    Ok(())
}
