//! `sandboxd cp`. Folders travel as tar streams.

use std::fs;
use std::io::{BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::StatusCode;
use sandboxd_client::{Client, Guest, Spawn};
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;

use super::unpack::unpack;
use crate::commands::transfer::{CHUNK_BYTES, body, name_within, remote, save, save_as};
use crate::print::is_broken_pipe;

#[derive(Debug, clap::Args)]
pub struct Cp {
    /// A local path, SANDBOX:PATH, or - for stdin. With /. at its end, what is in a folder
    source: String,
    /// Likewise, or - for stdout. If it is a folder that exists, the copy goes into it
    destination: String,
    /// Who owns the copies in the sandbox, and whose home relative paths start at
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
}

impl Cp {
    pub async fn run(self, client: &Client) -> Result<()> {
        let guest = async |id| anyhow::Ok(client.guest(id).await?.as_user(self.user.as_deref()));
        match (remote(&self.source), remote(&self.destination)) {
            (None, Some((id, path))) => upload(&self.source, &guest(id).await?, path).await,
            (Some((id, path)), None) => download(&guest(id).await?, path, &self.destination).await,
            _ => bail!("one of the two paths must be SANDBOX:PATH, and the other local"),
        }
    }
}

async fn upload(source: &str, guest: &Guest, path: &str) -> Result<()> {
    if source == "-" {
        return Ok(guest.write(path, body(tokio::io::stdin())).await?);
    }
    let facts = fs::metadata(source).with_context(|| format!("reading {source}"))?;
    let is_into = match guest.stat(path).await {
        Err(error) if error.is(StatusCode::NOT_FOUND) => path.ends_with('/') && !facts.is_dir(),
        found => found?.is_folder(),
    };
    let target =
        if is_into { format!("{path}/{}", name_within(source).display()) } else { path.into() };
    if facts.is_dir() {
        return upload_folder(source.into(), guest, target).await;
    }
    let file = tokio::fs::File::open(source).await.with_context(|| format!("reading {source}"))?;
    guest.write(&target, body(file)).await?;
    let entry = guest.stat(&target).await?;
    let mode = facts.mode() & 0o777;
    if facts.is_file() && entry.mode != mode {
        let chmod = Spawn::program(&["chmod", &format!("{mode:o}"), &entry.path]);
        guest.as_user(Some("root")).spawn(chmod).await?.succeed().await?;
    }
    Ok(())
}

async fn upload_folder(source: PathBuf, guest: &Guest, target: String) -> Result<()> {
    match guest.make_folder(&target).await {
        Err(error) if !error.is(StatusCode::CONFLICT) => return Err(error.into()),
        _ => {}
    }
    let tar = Spawn { stdin: true, cwd: Some(target), ..Spawn::program(&["tar", "-xof", "-"]) };
    let mut process = guest.spawn(tar).await?;
    let (input, (reader, writer)) = (process.input.clone(), tokio::io::duplex(CHUNK_BYTES));
    let packing = tokio::task::spawn_blocking(move || {
        let mut tar =
            tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer)));
        tar.follow_symlinks(false);
        // BusyBox's tar can't read those.
        tar.sparse(false);
        for entry in walkdir::WalkDir::new(&source).min_depth(1) {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type());
            if kind.is_file() || kind.is_dir() || kind.is_symlink() {
                tar.append_path_with_name(path, path.strip_prefix(&source)?)
                    .with_context(|| format!("reading {}", path.display()))?;
            }
        }
        anyhow::Ok(tar.into_inner()?.flush()?)
    });
    let sent = tokio::try_join!(input.feed(reader), process.succeed());
    if sent.is_err() {
        input.abandon().await;
    }
    let packed = packing.await?;
    // A broken pipe only says that the other end has failed.
    match packed {
        Err(error) if !is_broken_pipe(&error) => Err(error),
        _ => Ok(sent.map(drop)?),
    }
}

async fn download(guest: &Guest, path: &str, destination: &str) -> Result<()> {
    let entry = guest.stat(path).await?;
    let is_folder = entry.is_folder();
    if destination == "-" {
        ensure!(!is_folder, "{path} is a folder; `sandboxd exec` can run tar on it");
        return save(guest.read(path).await?, std::io::stdout()).await;
    }
    // The guest has no say in the name.
    let mut target = PathBuf::from(destination);
    if target.is_dir() || (destination.ends_with('/') && !is_folder) {
        target.push(name_within(path));
        ensure!(
            !(is_folder && target.is_symlink()),
            "{} is a link, which a sandbox may have left there",
            target.display()
        );
    }
    let writing = || format!("writing {}", target.display());
    if is_folder {
        return download_folder(guest, path, target.clone()).await.with_context(writing);
    }
    save_as(guest.read(path).await?, &target, target == Path::new(destination), entry.mode).await
}

async fn download_folder(guest: &Guest, path: &str, target: PathBuf) -> Result<()> {
    let tar = Spawn {
        cwd: Some(path.into()),
        reads_only: true,
        ..Spawn::program(&["tar", "-cf", "-", "."])
    };
    let (mut process, (reader, mut writer)) =
        (guest.spawn(tar).await?, tokio::io::duplex(CHUNK_BYTES));
    let unpacking = tokio::task::spawn_blocking(move || unpack(SyncIoBridge::new(reader), &target));
    let packed = process.pipe_to(async |bytes| anyhow::Ok(writer.write_all(&bytes).await?)).await;
    drop(writer);
    match (packed, unpacking.await?) {
        (Err(error), _) if !is_broken_pipe(&error) => Err(error),
        (_, unpacked) => Ok(unpacked?),
    }
}
