//! The process that unpacks one archive. It is chrooted into the target tree, and keeps only the
//! capabilities needed to set files' owners and attributes.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use rustix::process::{
    Resource, Rlimit, Signal, chdir, chroot, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use crate::digest::Digest;
use crate::extract::extract;
use crate::{Chunks, Kind, UnpackLimits};

/// The hidden command of our binary that calls [`run_unpacker`].
pub const UNPACK_COMMAND: &str = "unpack";
const MAX_HEAP_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Request {
    kind: Kind,
    tree: PathBuf,
    room: UnpackLimits,
}

#[derive(Serialize, Deserialize)]
struct Report {
    room: UnpackLimits,
    digest: Digest,
}

/// Unpacks a tar, which may be compressed, and subtracts what it used from `room`.
pub async fn unpack(
    kind: Kind,
    chunks: Chunks,
    tree: &Path,
    room: &mut UnpackLimits,
) -> Result<()> {
    unpack_and_digest(kind, chunks, tree, room).await.map(drop)
}

/// Like [`unpack`], and returns the digest of the decompressed tar.
pub(crate) async fn unpack_and_digest(
    kind: Kind,
    mut chunks: Chunks,
    tree: &Path,
    room: &mut UnpackLimits,
) -> Result<Digest> {
    let request = serde_json::to_string(&Request { kind, tree: tree.into(), room: *room })?;
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("sandboxd").args([UNPACK_COMMAND, &request]).env_clear().kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("starting the unpacker")?;
    let mut input = child.stdin.take().expect("it is piped");
    let feed = async move {
        // If the unpacker stops reading, its report gives the reason.
        while let Some(chunk) = chunks.try_next().await?
            && input.write_all(&chunk).await.is_ok()
        {}
        anyhow::Ok(())
    };
    let (fed, output) = tokio::join!(feed, child.wait_with_output());
    let output = fed.and(output.map_err(Into::into))?;
    let report: Result<Report, String> =
        serde_json::from_slice(&output.stdout).with_context(|| {
            format!(
                "the unpacker failed ({}): {}",
                output.status,
                String::from_utf8_lossy(&output.stderr).trim()
            )
        })?;
    let report = report.map_err(|why| anyhow!(why))?;
    *room = report.room;
    Ok(report.digest)
}

/// The unpacker's entry point. Call it while the process has only one thread.
pub fn run_unpacker(request: &str) -> Result<()> {
    let Request { kind, tree, room } = serde_json::from_str(request)?;
    confine(kind, &tree).with_context(|| format!("entering {}", tree.display()))?;
    let report = read_all(kind, room).map_err(|error| format!("{error:#}"));
    Ok(serde_json::to_writer(io::stdout(), &report)?)
}

fn confine(kind: Kind, tree: &Path) -> io::Result<()> {
    chroot(tree)?;
    chdir("/")?;
    setrlimit(
        Resource::Data,
        Rlimit { current: Some(MAX_HEAP_BYTES), maximum: Some(MAX_HEAP_BYTES) },
    )?;
    let for_files = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID
        | CapabilitySet::SETFCAP;
    let kept = match kind {
        Kind::Plain => CapabilitySet::empty(),
        Kind::Layer | Kind::Volume => for_files,
        // For attributes under `trusted.`.
        Kind::Overlay => for_files | CapabilitySet::SYS_ADMIN,
    };
    set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    set_no_new_privs(true)?;
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

fn read_all(kind: Kind, mut room: UnpackLimits) -> Result<Report> {
    let mut input = BufReader::with_capacity(256 << 10, io::stdin());
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let input: Box<dyn BufRead> = Box::new(io::Cursor::new(magic.clone()).chain(input));
    // Detect compression by the magic bytes: `docker save` states no media types, and registries
    // hold layers whose stated type is wrong.
    let tar: Box<dyn Read> = match magic[..] {
        // It starts with a name, which may be any bytes.
        _ if kind == Kind::Volume => input,
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0x28, 0xb5, 0x2f, 0xfd] => Box::new(zstd::Decoder::with_buffer(input)?),
        _ => input,
    };
    // Headers and padding fill no file, so they need a limit of their own.
    let mut tar = Hashing(tar.take(room.bytes.saturating_mul(2)), Sha256::new());
    extract(kind, &mut tar, &mut room)?;
    io::copy(&mut tar, &mut io::sink()).context("reading the archive's end")?;
    ensure!(
        tar.0.limit() > 0,
        "the archive is too large for builds.max_unpacked_mib, or for the storage that the team has left"
    );
    Ok(Report { room, digest: tar.1.into() })
}

struct Hashing<R>(R, Sha256);

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
