//! The daemon's side: starts the processes, feeds them, and takes their result.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use pmem_base::PMEM_ALIGNMENT;
use sandboxd_oci::{Chunks, Digest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;

use crate::process::{Job, Report, Request};
use crate::{CONVERT_COMMAND, Kind, Limits};

/// How many run at once. Each takes a uid.
pub const MAX_CONVERSIONS: u32 = 16;
/// A registry can be as slow as it likes, so images' layers leave some turns for the rest.
const MAX_LAYER_CONVERSIONS: usize = 12;
const MAX_REPORT_BYTES: u64 = 16 << 10;
const PIPE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Converter {
    erofs_utils: PathBuf,
    turns: Semaphore,
    layer_turns: Semaphore,
    free_uids: Mutex<Vec<u32>>,
}

struct Turn<'a> {
    converter: &'a Converter,
    uid: u32,
    _permit: SemaphorePermit<'a>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.converter.free_uids.lock().push(self.uid);
    }
}

impl Converter {
    pub fn new(erofs_utils: PathBuf, first_uid: u32) -> Self {
        let uids: Vec<_> = (first_uid..first_uid + MAX_CONVERSIONS).collect();
        Self {
            erofs_utils,
            turns: Semaphore::new(uids.len()),
            layer_turns: Semaphore::new(MAX_LAYER_CONVERSIONS),
            free_uids: uids.into(),
        }
    }

    /// Writes the file `image`, which is not synced, and returns the digest of the tar after
    /// decompression. Only root may reach the folder of `image`.
    pub async fn convert(
        &self,
        kind: Kind,
        tar: Chunks,
        image: &Path,
        room: Limits,
    ) -> Result<Digest> {
        let _layer_turn =
            if kind == Kind::Layer { Some(self.layer_turns.acquire().await?) } else { None };
        let (turn, root) = (self.turn().await?, &self.erofs_utils);
        let file = File::create(image).with_context(|| format!("creating {}", image.display()))?;
        fchown(&file, Some(turn.uid), None)?;
        let (from_reader, to_packer) = std::io::pipe()?;
        // A small pipe only makes it slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&to_packer, PIPE_BYTES);
        let pack = Job::Pack { kind, image: image.into() };
        let packer = spawn(
            Request { job: pack, root: root.clone(), uid: turn.uid, room },
            from_reader.into(),
            Stdio::null(),
        )?;
        let read = Request { job: Job::Rewrite(kind), root: root.clone(), uid: turn.uid, room };
        let reader = spawn(read, Stdio::piped(), to_packer.into())?;
        let pack = async {
            let (succeeded, said) = finish(packer).await?;
            ensure!(succeeded, "mkfs.erofs failed: {said}");
            Ok(())
        };
        // Whichever fails makes the other fail, and a reader's own fault is the one to report.
        let (mut read, mut pack) = (std::pin::pin!(feed(reader, tar)), std::pin::pin!(pack));
        let digest = tokio::select! {
            read = &mut read => match read? {
                Some(digest) => pack.await.map(|()| Some(digest))?,
                None => pack.await.map(|()| None)?,
            },
            packed = &mut pack => read.await.and_then(|digest| packed.map(|()| digest))?,
        };
        let seal = move || {
            fchown(&file, Some(0), Some(0))?;
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.set_len(file.metadata()?.len().next_multiple_of(PMEM_ALIGNMENT))
        };
        spawn_blocking(seal).await??;
        digest.context("mkfs.erofs stopped reading")
    }

    /// Unpacks the files and links of a tar, which may be compressed, into an empty folder.
    pub async fn unpack(&self, tar: Chunks, folder: &Path, room: Limits) -> Result<()> {
        let turn = self.turn().await?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        chown(folder, Some(turn.uid), None)?;
        let request = Request { job: Job::Unpack, root: folder.into(), uid: turn.uid, room };
        feed(spawn(request, Stdio::piped(), Stdio::null())?, tar).await.map(drop)
    }

    async fn turn(&self) -> Result<Turn<'_>> {
        let _permit = self.turns.acquire().await?;
        let uid = self.free_uids.lock().pop().expect("each permit has one");
        Ok(Turn { converter: self, uid, _permit })
    }
}

fn spawn(request: Request, input: Stdio, output: Stdio) -> Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sandboxd").args([CONVERT_COMMAND, &serde_json::to_string(&request)?]);
    command.env_clear().kill_on_drop(true).stdin(input).stdout(output).stderr(Stdio::piped());
    command.spawn().context("starting the converter")
}

/// Returns none if the process's own output was closed.
async fn feed(mut child: Child, mut chunks: Chunks) -> Result<Option<Digest>> {
    let mut input = child.stdin.take().expect("it is piped");
    let _ = rustix::pipe::fcntl_setpipe_size(&input, PIPE_BYTES);
    let write = async move {
        // If it stops reading, its report gives the reason.
        while let Some(chunk) = chunks.try_next().await?
            && input.write_all(&chunk).await.is_ok()
        {}
        Ok(())
    };
    let ((), (_, said)) = tokio::try_join!(write, finish(child))?;
    match serde_json::from_str(&said).with_context(|| format!("the converter failed: {said}"))? {
        Report::Done(digest) => Ok(Some(digest)),
        Report::OutputClosed => Ok(None),
        Report::Refused(why) => Err(anyhow!(why)),
    }
}

/// Returns whether it has succeeded, and what it wrote to stderr.
async fn finish(mut child: Child) -> Result<(bool, String)> {
    let (errors, mut said) = (child.stderr.take().expect("it is piped"), Vec::new());
    errors.take(MAX_REPORT_BYTES).read_to_end(&mut said).await?;
    let (status, said) = (child.wait().await?, String::from_utf8_lossy(said.trim_ascii()));
    Ok((
        status.success(),
        if status.success() { said.into() } else { format!("{said} ({status})") },
    ))
}
